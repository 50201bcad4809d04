"""Which floating-point type a `precision` setting means on a device."""

import torch

from txl_dist.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(precision: str, device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32" if precision == "auto" else precision
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use fp16.")
    if precision == "auto":
        return "bf16" if has_bf16 else "fp16"
    return precision
