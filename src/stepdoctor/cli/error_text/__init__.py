"""Explains PyTorch's and CUDA's cryptic errors from their text alone."""

from stepdoctor.cli.error_text.matching import find_errors

__all__ = ["explain_error"]


def explain_error(text: str) -> str | None:
    """Markdown on the root error in a message, traceback or log; None if none is known."""
    errors = find_errors(text)
    if not errors:
        return None
    root, *others = errors
    sections = [
        f"# {root.title}",
        root.meaning,
        "## Likely causes",
        _bullets(root.causes),
        "## Next step",
        root.next_step,
    ]
    if unrelated := [error.title for error in others if error.role == root.role]:
        sections += ["## Later in the same text", _bullets(unrelated)]
    return "\n\n".join(sections) + "\n"


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
