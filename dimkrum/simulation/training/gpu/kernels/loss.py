"""The part of the head between its large matrix products: ReLU, logits, cross-entropy and their gradients."""

import triton
import triton.language as tl

from dimkrum.simulation.training.gpu.kernels.common import widen
from dimkrum.simulation.training.settings import EMPTY

EMPTY_LABEL = tl.constexpr(EMPTY)


@triton.jit(do_not_specialize=["num_classes"])
def loss_gradient_kernel(
    activations_ptr,
    output_matrix_ptr,
    labels_ptr,
    sizes_ptr,
    step_ptr,
    logit_gradients_ptr,
    hidden_gradients_ptr,
    matrix_stride,
    num_classes,
    HIDDEN: tl.constexpr,
    HIDDEN_WIDTH: tl.constexpr,
    CLASS_WIDTH: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
):
    """One example. `activations` are its logits, or with a HIDDEN layer that layer's outputs before the ReLU.

    In that case they are overwritten with the output layer's inputs.
    """
    client, batch_size = tl.program_id(1).to(tl.int64), tl.num_programs(0)
    example = client * batch_size + tl.program_id(0)
    batch = tl.load(step_ptr) * tl.num_programs(1) + client
    label = tl.load(labels_ptr + batch * batch_size + tl.program_id(0))
    size = tl.maximum(tl.load(sizes_ptr + batch), 1)
    class_ = tl.arange(0, BLOCK_CLASSES)
    is_class = class_ < num_classes

    if HIDDEN:
        unit = tl.arange(0, BLOCK_HIDDEN)
        is_unit = unit < HIDDEN_WIDTH
        hidden = widen(tl.load(activations_ptr + example * HIDDEN_WIDTH + unit, mask=is_unit, other=0.0))
        is_active = hidden > 0
        hidden = tl.where(unit == HIDDEN, 1.0, tl.where(hidden < 0, 0.0, hidden))
        matrix_ptr = (
            output_matrix_ptr + client * matrix_stride + class_[:, None] * HIDDEN_WIDTH + unit[None, :]
        )
        matrix = widen(tl.load(matrix_ptr, mask=is_class[:, None] & is_unit[None, :], other=0.0))
        logits = tl.sum(matrix * hidden[None, :], axis=1)
    else:
        logits = widen(tl.load(activations_ptr + example * CLASS_WIDTH + class_, mask=is_class, other=0.0))

    logits = tl.where(is_class, logits, -float("inf"))
    odds = tl.exp(logits - tl.max(logits))
    gradient = (odds / tl.sum(odds) - (class_ == label).to(odds.dtype)) / size.to(odds.dtype)
    gradient = tl.where(label == EMPTY_LABEL, 0.0, gradient)
    tl.store(logit_gradients_ptr + example * CLASS_WIDTH + class_, gradient, mask=class_ < CLASS_WIDTH)

    if HIDDEN:
        hidden_gradient = tl.where(is_active, tl.sum(matrix * gradient[:, None], axis=0), 0.0)
        tl.store(hidden_gradients_ptr + example * HIDDEN_WIDTH + unit, hidden_gradient, mask=is_unit)
        tl.debug_barrier()  # several warps read each activation
        tl.store(activations_ptr + example * HIDDEN_WIDTH + unit, hidden, mask=is_unit)
