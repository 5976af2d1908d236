"""Takes our frames out of a traceback, so that it reads as in a plain run."""

from types import TracebackType

from stepdoctor.patching.frames import is_own


def past_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    """For a handler of ours that re-raises: a bare `raise` does not add its frame again."""
    while traceback is not None and is_own(traceback.tb_frame.f_code):
        traceback = traceback.tb_next
    return traceback


def entries(traceback: TracebackType | None) -> list[TracebackType]:
    """A traceback's entries as a plain run would have them, outermost first."""
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not is_own(code):
            # Under a mode, a function that is written in Python runs again from its top.
            names = [entry.tb_frame.f_code.co_name for entry in kept[-2:]]
            if names == [code.co_name, "handle_torch_function"]:
                del kept[-2:]
            kept.append(traceback)
        traceback = traceback.tb_next
    return kept


def hide_own_frames(exception: BaseException) -> None:
    """Strip the exception's traceback, and those of its causes, in place."""
    pending: list[BaseException | None] = [exception]
    seen = set()
    while pending:
        error = pending.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        stripped = None
        for entry in reversed(entries(error.__traceback__)):
            stripped = TracebackType(stripped, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        error.__traceback__ = stripped
        pending += [error.__cause__, error.__context__]
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
