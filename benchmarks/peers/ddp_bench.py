"""Times PyTorch's DDP on a transformer of distilgpt2's size, by the method of the gpt2 example's `time`."""

import contextlib
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

WIDTH, VOCABULARY, ROUNDS = 768, 50257, 7


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(1024, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.02)
        layers = (nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, "gelu", norm_first=True) for _ in range(6))
        self.blocks = nn.Sequential(*layers, nn.LayerNorm(WIDTH))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.blocks(self.tokens(text[:-1]) + self.positions.weight[: len(text) - 1])
        return nn.functional.cross_entropy(hidden @ self.tokens.weight.T, text[1:])


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    # Gradients that are views of the buckets are DDP's fastest setting.
    model = nn.parallel.DistributedDataParallel(Model(), gradient_as_bucket_view=True)
    optimizer, text = torch.optim.SGD(model.parameters(), 1e-6), torch.arange(int(sys.argv[2]) + 1)
    for index in range(-2, ROUNDS):
        seconds = torch.zeros(2, dtype=torch.float64)
        for kind, context in enumerate([model.no_sync, contextlib.nullcontext]):
            dist.barrier()
            start = time.perf_counter()
            with context():
                model(text).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            seconds[kind] = time.perf_counter() - start
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        if dist.get_rank() == 0 and index >= 0:
            print(*seconds.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
