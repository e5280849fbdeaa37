"""Ways to make awkward tensors, and to compare trees of them bit for bit."""

import sys
import types

import numpy as np
import torch

from picklegate.convert.tensors import DTYPES


def flatten(value, path=()):
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        value = value.tolist()
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, torch.Tensor):
        return {".".join(path) or "tensor": value}
    items = value.items() if hasattr(value, "items") else ()
    items = enumerate(value) if isinstance(value, list | tuple) else items
    return {k: t for key, item in items for k, t in flatten(item, (*path, str(key))).items()}


def bits(tensor):
    if tensor.is_meta:
        return tensor.dtype, tuple(tensor.shape)
    if tensor.is_quantized or tensor.layout != torch.strided:
        dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        return tensor.dtype, tensor.layout, bits(dense)
    if "bits" in str(tensor.dtype):  # these cannot be copied
        return tensor.dtype, tensor.view(torch.uint8).tolist()
    plain = tensor.detach().resolve_conj().resolve_neg()
    packed = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain)
    return plain.dtype, tuple(plain.shape), packed.reshape(-1).view(torch.uint8).tolist()


def add_project_code(monkeypatch):
    module = types.ModuleType("mymodels")
    module.Net = type("Net", (torch.nn.Module,), {})
    monkeypatch.setitem(sys.modules, "mymodels", module)


def random_view(generator):
    dtype = getattr(torch, generator.choice([name for name in DTYPES if "float4" not in name]))
    raw = torch.tensor(list(generator.randbytes(240 * dtype.itemsize)), dtype=torch.uint8)
    tensor = (raw % 2 if dtype == torch.bool else raw).view(dtype).reshape(4, 6, 10)
    changes = [
        lambda t: t.permute(*generator.sample(range(t.ndim), t.ndim)),
        lambda t: t[1::2] if t.ndim else t,
        lambda t: t[..., -1] if t.ndim and t.numel() else t,
        lambda t: t.unsqueeze(0).expand(3, *t.shape),
        lambda t: t[:0] if t.ndim and generator.random() < 0.3 else t,
        lambda t: t.conj(),
        lambda t: t.conj().imag if t.is_complex() else t,
        lambda t: t._neg_view() if t.dtype in (torch.int32, torch.float64) else t,
    ]
    for change in generator.choices(changes, k=generator.randrange(5)):
        tensor = change(tensor)
    return torch.nn.Parameter(tensor, requires_grad=False) if generator.random() < 0.2 else tensor


def model_loaded_by(printed):
    """Run the Python that `convert` printed."""
    names = {}
    exec("\n".join(line.strip() for line in printed.splitlines() if line.startswith("    ")), names)
    return names["model"]
