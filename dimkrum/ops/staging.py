"""Bounded copies of what a kernel cannot read in place: strided tensors, and to and from a GPU."""

import torch
from torch import Tensor


def copy_range(source: Tensor, start: int, out: Tensor) -> None:
    """Fill the vector `out` from `source.flatten()[start:]`, without flattening a strided `source`."""
    source, count = source.detach(), len(out)
    if source.is_contiguous() or source.ndim == 1:
        out.copy_(source.view(-1)[start : start + count])
        return
    row_length = source[0].numel()
    done = 0
    while done < count:
        row, within = divmod(start + done, row_length)
        whole_rows = 0 if within else (count - done) // row_length
        if whole_rows:
            rows = source[row : row + whole_rows]
            out[done : done + rows.numel()].view(rows.shape).copy_(rows)
            done += rows.numel()
        else:
            length = min(row_length - within, count - done)
            copy_range(source[row], within, out[done : done + length])
            done += length


class Stage:
    """A reused (n, width) buffer on the device that the tensors are on."""

    def __init__(self, n: int, width: int, dtype: torch.dtype, device: torch.device):
        self._buffer = torch.empty(n, width, dtype=dtype, device=device)

    def claim(self) -> Tensor:
        """The buffer to fill."""
        return self._buffer

    def publish(self) -> Tensor:
        """The filled values, where the kernels can read them."""
        return self._buffer


class UploadStage(Stage):
    """Two pinned and two device buffers, so that filling, uploading and computing overlap."""

    def __init__(self, n: int, width: int, dtype: torch.dtype, device: torch.device):
        self._host = torch.empty(2, n, width, dtype=dtype, device="cpu", pin_memory=True)
        self._device = torch.empty(2, n, width, dtype=dtype, device=device)
        self._compute, self._upload = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        self._uploaded = [torch.cuda.Event(), torch.cuda.Event()]
        self._turn = 0
        self._upload.wait_stream(self._compute)  # earlier work may still use the memory just allocated

    def claim(self) -> Tensor:
        self._turn ^= 1
        self._uploaded[self._turn].synchronize()
        return self._host[self._turn]

    def publish(self) -> Tensor:
        with torch.cuda.stream(self._upload):
            self._device[self._turn].copy_(self._host[self._turn], non_blocking=True)
        self._uploaded[self._turn].record(self._upload)
        # The next upload overwrites the other buffer, whose kernels are all queued by now.
        self._upload.wait_stream(self._compute)
        self._compute.wait_event(self._uploaded[self._turn])
        return self._device[self._turn]


class Download:
    """A copy from a GPU to the host that is queued at once, and waited for only by `finish`."""

    def __init__(self, source: Tensor, out: Tensor):
        self._out, self._pinned = out, source.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(source.device).record_event()

    def finish(self) -> None:
        self._arrived.synchronize()
        self._out.copy_(self._pinned)
