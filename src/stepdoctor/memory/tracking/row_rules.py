"""Where each ATen operator puts the rows of its inputs. An operator with no rule couples them."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from stepdoctor.memory.tracking.op import Op, Outcome, Reduced
from stepdoctor.memory.tracking.rows import Coupled, Rows

_NO_REDUCTION, _MEAN = 0, 1  # at::Reduction
OPEN_END = 2**62  # A slice that ends at or past this was written without an end.


Rule = TypeVar("Rule", bound=Callable[[Op], Outcome])
_RULES: dict[str, Callable[[Op], Outcome]] = {}
# These keep a tensor's values, so `arange(rows)` may pass through them.
_KEEP_POSITIONS = {"view", "unsqueeze", "expand", "slice", "alias", "detach", "clone", "_to_copy"}
_TAKE_POSITIONS = {"index", "index_put"}


def follow(op: Op, is_pointwise: bool) -> Outcome:
    has_positions = any(rows.positions for rows in op.marks.values())
    if has_positions and op.name not in _KEEP_POSITIONS | _TAKE_POSITIONS:
        raise Coupled(f"`{op.name}` uses the position of a row in the batch")
    rule = _RULES.get(op.name, _pointwise if is_pointwise else None)
    if rule is None:
        raise Coupled(f"`{op.name}` is not known to keep rows apart")
    return rule(op)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


# Elementwise operators that lack torch's `pointwise` tag, in some release or overload.
@_rule("""alias detach clone _to_copy copy fill zero lift_fresh where masked_fill floor_divide rsub
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like bernoulli uniform
    normal exponential native_dropout native_dropout_backward gelu gelu_backward elu elu_backward
    celu hardtanh hardtanh_backward hardswish hardsigmoid hardshrink softshrink leaky_relu
    leaky_relu_backward log_sigmoid_forward softplus softplus_backward mish silu silu_backward
    threshold relu _prelu_kernel complex polar _conj eq ne lt le gt ge abs __and__ __or__""")
def _pointwise(op: Op) -> Rows:
    return op.broadcast(op.tensors)


@_rule("view")
def _view(op: Op) -> Rows:
    rows, old, new = op.only(), op.tensors[0].shape, list(op.args.get("size") or ())
    if not new:
        raise op.coupled()
    if -1 in new:
        new[new.index(-1)] = math.prod(old) // max(-math.prod(new), 1)
    if not rows.inner:
        if rows.dim or (old[0] and new[0] % old[0]):
            raise op.coupled()
        return rows
    # In the flat order of the elements, this many blocks come before the rows' index.
    before, fits = math.prod(old[: rows.dim]) * rows.outer, []
    for dim in range(len(new)):
        start, end = math.prod(new[:dim]), math.prod(new[: dim + 1])
        if start and before % start == 0 and end % (before * op.rows) == 0:
            fits.append(Rows(dim, before // start, end // (before * op.rows), rows.positions))
    if not fits:
        raise op.coupled()
    # One row fits in several places. A wrong choice shows in the comparison with two rows.
    exact = [found for found in fits if found.outer == found.inner == 1]
    if exact:
        return min(exact, key=lambda found: abs(found.dim - rows.dim))
    stays = fits[0][:2] == rows[:2] or fits[-1].dim == len(new) - 1
    return fits[0] if stays else fits[-1]


@_rule("expand repeat")
def _expand(op: Op) -> Rows:
    rows, tensor = op.only(), op.tensors[0]
    sizes = op["size" if op.name == "expand" else "repeats"]
    dim = rows.dim + len(sizes) - tensor.ndim
    if op.name == "repeat" and (rows.inner or sizes[dim] == 1):
        return Rows(dim, rows.outer * sizes[dim], rows.inner)
    if op.name == "repeat" or sizes[dim] not in (-1, tensor.shape[rows.dim]):
        raise op.coupled()
    return rows.at(dim)


@_rule("t transpose permute")
def _permute(op: Op) -> Rows:
    rows, ndim = op.only(), op.tensors[0].ndim
    if op.name == "permute":
        return rows.at(op.dims("dims").index(rows.dim))
    a, b = (0, ndim - 1) if op.name == "t" else (op["dim0"] % ndim, op["dim1"] % ndim)
    return rows.at({a: b, b: a}.get(rows.dim, rows.dim))


@_rule("unsqueeze stack")
def _insert_dimension(op: Op) -> Rows:
    rows = _alike(op)
    return rows.at(rows.dim + (op["dim"] % (op.tensors[0].ndim + 1) <= rows.dim))


@_rule("squeeze")
def _squeeze(op: Op) -> Rows:
    shape = op.tensors[0].shape
    return _without(op, op.only(), [dim for dim in op.dims() if shape[dim] == 1])


@_rule("select unbind")
def _select(op: Op) -> Rows:
    return _without(op, op.only(), op.dims())


def _without(op: Op, rows: Rows, dims: list[int]) -> Rows:
    if rows.dim in dims:
        raise op.coupled()
    return rows if op.args.get("keepdim") else rows.at(rows.dim - sum(d < rows.dim for d in dims))


def _alike(op: Op) -> Rows:
    """The rows of inputs that don't broadcast, so that all of them must have rows."""
    # `cat` skips a tensor of shape (0,), with which key-value caches begin.
    found = {op.of(tensor) for tensor in op.tensors if op.of(tensor) or tensor.shape != (0,)}
    rows = found.pop()
    if found or rows is None:
        raise op.coupled()
    return rows


@_rule("cat")
def _cat(op: Op) -> Rows:
    rows, parts = _alike(op), [tensor for tensor in op.tensors if op.of(tensor)]
    if op["dim"] % parts[0].ndim != rows.dim or len(parts) == 1:
        return rows
    if not rows.inner:
        raise op.coupled()
    return Rows(rows.dim, rows.outer * len(parts), rows.inner)


@_rule("""_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort topk
    glu split unsafe_split split_with_sizes scatter scatter_add scatter_reduce flip roll
    _softmax_backward_data _log_softmax_backward_data _fft_r2c _fft_c2r _fft_c2c""")
def _along_other_dimensions(op: Op) -> Rows:
    rows = _alike(op)
    if rows.dim in op.dims("dims" if "dims" in op.args else "dim"):
        raise op.coupled()
    return rows


@_rule("gather")
def _gather(op: Op) -> Rows:
    is_table = op["self"].ndim == 1 and not op.of(op["self"])
    return op.only("index") if is_table else _along_other_dimensions(op)


@_rule("slice")
def _slice(op: Op) -> Rows:
    is_all = not op["start"] and op["step"] == 1 and (op["end"] is None or op["end"] >= OPEN_END)
    return op.only() if is_all else _along_other_dimensions(op)


@_rule("unfold")
def _unfold(op: Op) -> Rows:
    rows = op.only()
    if rows.dim in op.dims("dimension"):
        raise op.coupled()
    return rows


@_rule("constant_pad_nd")
def _pad(op: Op) -> Rows:
    rows = op.only()
    if any(op["pad"][2 * (op.tensors[0].ndim - 1 - rows.dim) :][:2]):
        raise op.coupled()
    return rows


@_rule("native_layer_norm _fused_rms_norm tril triu")
def _over_last_dimensions(op: Op) -> Rows:
    rows = op.only()
    last = len(op["normalized_shape"]) if "normalized_shape" in op.args else 2
    if rows.dim >= op.tensors[0].ndim - last:
        raise op.coupled()
    return rows


_COMBINED = {
    "sum": Reduced("sum"),
    "nansum": Reduced("sum"),
    "count_nonzero": Reduced("sum"),
    **dict.fromkeys(["max", "amax", "any", "_is_any_true"], Reduced("max")),
    **dict.fromkeys(["min", "amin", "all", "_is_all_true"], Reduced("min")),
}


@_rule("""sum nansum count_nonzero mean max amax any min amin all prod argmax argmin logsumexp var
    std var_mean std_mean norm linalg_vector_norm median kthvalue _is_all_true _is_any_true""")
def _reduce(op: Op) -> Outcome:
    if "other" in op.args:
        return _pointwise(op)
    rows, dims = op.only(), op.dims()
    if rows.dim not in dims:
        return _without(op, rows, dims)
    if op.name == "mean":
        return Reduced("mean", math.prod(op.tensors[0].shape[dim] for dim in dims))
    returns_indices = op.name in ("max", "min") and "dim" in op.args
    if op.name not in _COMBINED or returns_indices:
        raise op.coupled()
    return _COMBINED[op.name]


@_rule("aminmax")
def _extremes(op: Op) -> Outcome:
    rows, dims = op.only(), op.dims()
    return Reduced("min", second="max") if rows.dim in dims else _without(op, rows, dims)


@_rule("""mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits""")
def _elementwise_loss(op: Op) -> Outcome:
    rows = _pointwise(op)
    if op["reduction"] == _NO_REDUCTION:
        return rows
    count = max(op["self"].numel(), op["target"].numel())
    return Reduced("mean", count) if op["reduction"] == _MEAN else Reduced("sum")


@_rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(op: Op) -> Outcome:
    rows = op.of(op["self"])
    if rows is None or rows.dim == 1 or op["self"].ndim == 1 or op.of(op["weight"]):
        raise op.coupled()
    result = rows.at(max(rows.dim - 1, 0))
    if op.of(op["target"]) != result:
        raise op.coupled()
    if op["reduction"] == _NO_REDUCTION:
        return result
    return Reduced("mean", None) if op["reduction"] == _MEAN else Reduced("sum")


@_rule("mm addmm bmm baddbmm mv addmv dot")
def _product(op: Op) -> Outcome:
    *bias, left, right = op.tensors
    on_left, on_right = op.of(left), op.of(right)
    inner_left, inner_right = left.ndim - 1, max(right.ndim - 2, 0)
    ndim = max(left.ndim, right.ndim) - (right.ndim == 1)
    if on_left and on_left.dim == inner_left and on_right == on_left.at(inner_right) and not bias:
        return Reduced("sum")
    is_batched = ndim == 3 and on_left == on_right
    if on_left and on_left.dim == (0 if is_batched else left.ndim - 2 if not on_right else None):
        rows = on_left
    elif on_right and not on_left and right.ndim > 1 and on_right.dim == right.ndim - 1:
        rows = on_right
    else:
        raise op.coupled()
    return _with_values(op, rows, ndim, bias)


def _with_values(op: Op, rows: Rows, ndim: int, values: Sequence[Tensor]) -> Rows:
    """`rows`, if these tensors broadcast against a result that has them."""
    if any(map(op.of, values)) and op.broadcast(values, ndim) != rows:
        raise op.coupled()
    op.require_broadcasts(values, rows.dim - ndim)
    return rows


@_rule("""convolution native_group_norm max_pool2d_with_indices max_pool3d_with_indices avg_pool2d
    avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d channel_shuffle""")
def _batch_first(op: Op) -> Outcome:
    rows = op.only()
    if rows.dim:
        raise op.coupled()
    return rows if "pool" in op.name else [rows]


@_rule("""native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    cudnn_batch_norm miopen_batch_norm""")
def _batch_norm(op: Op) -> Outcome:
    """The tracker has refused batch statistics before this, unless the user asked for them."""
    rows = op.of(op["input"])
    if rows and (rows.dim == 1 or op.rows == 1) and op["running_mean"] is None and op["training"]:
        # Instance norm, which makes each row's channels into channels of their own.
        if op.rows > 1 and any(op.of(tensor) != rows.at(0) for tensor in op.tensors[1:]):
            raise op.coupled()
        return [Rows(1, inner=op["input"].shape[1] // op.rows)]
    return _batch_first(op)


@_rule("im2col col2im pixel_shuffle pixel_unshuffle grid_sampler_2d grid_sampler_3d")
def _batch_first_unless_unbatched(op: Op) -> Rows:
    rows = _alike(op)
    if rows.dim or op.tensors[0].ndim < (3 if op.name == "col2im" else 4):
        raise op.coupled()
    return rows


@_rule("convolution_backward")
def _convolution_backward(op: Op) -> Outcome:
    rows = op.only("grad_output", "input")
    if rows.dim or any(op["output_mask"][1:]):
        raise op.coupled()
    return [rows]


@_rule("""_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""")
def _attention(op: Op) -> Outcome:
    rows = op.broadcast(op.tensors)
    if rows.dim >= op["query"].ndim - 2:
        raise op.coupled()
    return [rows]


@_rule("_cdist_forward _euclidean_dist")
def _distances(op: Op) -> Rows:
    rows, ndim = op.broadcast(op.tensors[:1]), op.tensors[0].ndim
    if rows.dim == ndim - 2 and not op.of(op.tensors[1]):
        return rows
    if rows.dim >= ndim - 2:
        raise op.coupled()
    return _alike(op)


@_rule("mkldnn_rnn_layer _cudnn_rnn")
def _recurrent(op: Op) -> Outcome:
    # oneDNN is always given its input with time first, whatever `batch_first` says.
    dim = 0 if op.name == "_cudnn_rnn" and op["batch_first"] else 1
    rows = op.of(op["input"])
    states = [op.args[n] for n in ("hx", "cx", "hx_", "cx_") if op.args.get(n) is not None]
    if rows is None or rows.dim != dim or op["batch_sizes"]:
        raise op.coupled()
    state = rows.at(states[0].ndim - 2)
    if any(op.of(each) != state for each in states) or len(op.marks) > 1 + len(states):
        raise op.coupled()
    return [rows, state, state]


@_rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def _recurrent_cell(op: Op) -> Rows:
    rows = op.only("input_gates", "hidden_gates", "cx", "hx")
    if rows.dim:
        raise op.coupled()
    return rows


@_rule("embedding")
def _embedding(op: Op) -> Rows:
    if op["scale_grad_by_freq"]:
        raise op.coupled()
    return op.only("indices")


@_rule("index_select")
def _index_select(op: Op) -> Rows:
    (dim,) = op.dims()
    if op.of(op["index"]):
        return op.only("index").at(dim)
    if op.only().dim == dim:
        raise op.coupled()
    return op.only()


@_rule("masked_select")
def _masked_select(op: Op) -> Rows:
    rows = _pointwise(op)
    if rows.dim or rows.outer != 1:
        raise op.coupled()
    return Rows(0, inner=0)


@_rule("index index_put")
def _index(op: Op) -> Rows:
    source = op.of(op["self"])
    if source and source.positions:
        raise op.coupled()
    rows, ndim = _indexed(op, source)
    if op.name == "index":
        return rows
    if source is None:
        raise op.coupled()
    _with_values(op, rows, ndim, [op["values"]])
    return source


def _indexed(op: Op, source: Rows | None) -> tuple[Rows, int]:
    """The rows and the number of dimensions of `self[indices]`."""
    by_dim: list[Tensor | None] = []
    for index in op["indices"]:
        by_dim += [index] * (index.ndim if _is_mask(index) else 1)
    used = [dim for dim, index in enumerate(by_dim) if index is not None]
    indices = [index for index in op["indices"] if index is not None]
    added = max(1 if _is_mask(index) else index.ndim for index in indices)
    ndim = op["self"].ndim - len(used) + added
    start = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    if source and not any(map(op.of, indices)) and source.dim not in used:
        dim = source.dim - sum(each < source.dim for each in used)
        return source.at(dim + added if dim >= start else dim), ndim
    if any(map(_is_mask, indices)):
        is_aligned = source and source.dim == start and op.of(indices[0]) == source.at(0)
        if len(indices) > 1 or not (source and is_aligned and source.outer == 1):
            raise op.coupled()
        return Rows(start, inner=0), ndim
    # The rows' own dimension must be indexed by `arange(rows)`, and no other may be.
    steps = {dim: rows.positions for dim in used if (rows := op.of(by_dim[dim])) and rows.positions}
    is_in_order = source is None or (source.outer == 1 and source.inner > 0)
    if steps != ({source.dim: source.inner} if source else {}) or not is_in_order:
        raise op.coupled()
    op.marks.update({key: rows._replace(positions=0) for key, rows in op.marks.items()})
    rows = op.broadcast(indices)
    return rows.at(start + rows.dim), ndim


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
