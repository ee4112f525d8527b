"""Runs on 2 ranks: DistilGPT-2's tokens/s under DDP or PyTorch's pipelining. Rank 0 prints them."""

import sys
import time

import torch
import torch.distributed as dist
from contenders import WORLD, join_gloo
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM


class Half(torch.nn.Module):
    """The blocks before `cut` with the embeddings, or the others with the head."""

    def __init__(self, model, cut):
        super().__init__()
        body = model.transformer
        self.blocks, self.tied = body.h[cut:] if WORLD.rank else body.h[:cut], body.wte
        self.edge, self.drop = body.ln_f if WORLD.rank else body.wpe, body.drop

    def forward(self, x):
        if not WORLD.rank:
            x = self.drop(self.tied(x) + self.edge(torch.arange(x.shape[1])))
        for block in self.blocks:
            x = block(x)
        return torch.nn.functional.linear(self.edge(x), self.tied.weight) if WORLD.rank else x


def ddp(model, _):
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)

    def backward(tokens):
        own = tokens.chunk(2)[WORLD.rank]
        wrapped(input_ids=own, labels=own).loss.backward()

    return wrapped, backward


def pipelining(model, cut):
    def loss(logits, tokens):
        return model.loss_function(logits, tokens, model.config.vocab_size)

    half = Half(model, cut)
    schedule = Schedule1F1B(PipelineStage(half, WORLD.rank, 2, torch.device("cpu")), 4, loss)

    def backward(tokens):
        if WORLD.rank:
            schedule.step(target=tokens, return_outputs=False)
        else:
            schedule.step(tokens)
        dist.all_reduce(half.tied.weight.grad)  # As Megatron-LM keeps the two copies tied.

    return half, backward


name, (batch, length, warm_up, steps, cut) = sys.argv[1], map(int, sys.argv[2:])
join_gloo()
whole = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).train()
part, backward = {"DDP": ddp, "pipelining": pipelining}[name](whole, cut)
optimizer = torch.optim.AdamW(part.parameters(), 1e-4, fused=True)
torch.manual_seed(0)
for number, tokens in enumerate(torch.randint(50_000, (warm_up + steps, batch, length))):
    if number == warm_up:
        WORLD.Barrier()
        start = time.perf_counter()
    optimizer.zero_grad()
    backward(tokens)
    optimizer.step()
WORLD.Barrier()
if not WORLD.rank:
    print(batch * length * steps / (time.perf_counter() - start))
dist.destroy_process_group()
