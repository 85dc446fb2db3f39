"""`generate` from cold: greedy decoding of three padded prompts, with every compile that they cause."""

import time
from typing import Any

import backends
import checks
import probes
import torch
import workloads
from probes import Figures
from torch import Tensor

_TOKENS = 128
_PROMPTS = [(1, 8), (1, 13), (2, 11)]  # rows and tokens
_PADDING = 3  # tokens, at the left of the first row


class Generation:
    def __init__(self, name: str, device: str) -> None:
        torch.manual_seed(0)
        self._device = device
        self._model = workloads.new_model(name.partition("_")[0], device).to(workloads.dtype_on(device)).eval()
        self._prompts = []
        for shape in _PROMPTS:
            mask = torch.ones(shape, dtype=torch.int64, device=device)
            mask[0, :_PADDING] = 0
            self._prompts.append((torch.randint(3, 30000, shape, device=device) * mask, mask))
        self._generate(*self._prompts[0], tokens=2)  # starts PyTorch's libraries

    def run(self, backend: str) -> Figures:
        plain = self._model.forward
        probes.synchronize(self._device)
        start = time.perf_counter()
        self._model.forward = backends.compiled(plain, backend, dynamic=None)
        outputs = [self._generate(ids, mask, _TOKENS) for ids, mask in self._prompts]
        probes.synchronize(self._device)
        seconds = time.perf_counter() - start
        self._model.forward = plain
        error = max(self._check(output, mask) for output, (_, mask) in zip(outputs, self._prompts, strict=True))
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return {"generate_s": round(seconds, 2), "graphs": graphs, "relative_error": error}

    def _generate(self, ids: Tensor, mask: Tensor, tokens: int) -> Any:
        return self._model.generate(
            ids,
            attention_mask=mask,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
            use_cache=True,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )

    @torch.no_grad()
    def _check(self, output: Any, prompt_mask: Tensor) -> float:
        """A near tie may change a token, so every step's logits are compared with eager's for the same tokens."""
        mask = torch.nn.functional.pad(prompt_mask, (0, _TOKENS - 1), value=1)
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        want = self._model(output.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits[:, -_TOKENS:]
        return checks.check([torch.stack(output.logits, 1).float()], [want.float()], random=False)
