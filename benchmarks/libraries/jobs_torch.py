"""The models of jobs.py in PyTorch. They run eagerly: torch.compile takes longer than any of these whole jobs."""

from collections.abc import Callable
from typing import Any

import jobs
import torch
from torch import nn
from torch.nn import functional as F

Run = Callable[..., Any]


def _with_weights(model: nn.Module) -> nn.Module:
    state = jobs.weights_for({key: tuple(tensor.shape) for key, tensor in model.state_dict().items()})
    model.load_state_dict({key: torch.from_numpy(array) for key, array in state.items()})
    return model


def _training(model: nn.Module, loss_of: Run) -> Run:
    optimizer = torch.optim.Adam(_with_weights(model).parameters(), 1e-4, fused=True)

    def step(*batch: Any) -> float:
        *inputs, targets = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        (loss := loss_of(model(*inputs), targets)).backward()
        optimizer.step()
        return loss.item()

    return step


def _serving(model: nn.Module) -> Run:
    _with_weights(model).eval()
    return torch.inference_mode()(lambda x, *others: model(torch.from_numpy(x), *others))


def _sums(rows: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, owners, rows)


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.elements, self.hidden, self.out = nn.Embedding(4, 64), nn.Linear(64, 64), nn.Linear(64, 1)
        self.messages = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.updates = nn.ModuleList(nn.Linear(128, 64) for _ in range(3))

    def forward(self, elements: Any, senders: Any, bonds: Any, atoms: Any) -> Any:
        h, receivers = self.elements(elements), torch.repeat_interleave(bonds.diff())
        for message, update in zip(self.messages, self.updates):
            received = _sums(message(h).relu().index_select(0, senders), receivers, len(h))
            h = h + update(torch.cat([h, received], 1)).relu()
        return self.out(_sums(self.hidden(h).relu(), torch.repeat_interleave(atoms.diff()), len(atoms) - 1))[:, 0] / 10


def graph_network() -> Run:
    return _training(GraphNetwork(), F.mse_loss)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(jobs.WORDS, 128), nn.Embedding(128, 128)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(128, jobs.CLASSES)

    def forward(self, ids: Any) -> Any:
        return self.head(self.blocks(self.words(ids) + self.positions(torch.arange(ids.shape[1]))).mean(1))


def encoder() -> Run:
    return _training(Encoder(), F.cross_entropy)


encoder_that_counts = encoder


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(128), nn.LayerNorm(128)
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(*n) for n in [(128, 384), (128, 128), (128, 512), (512, 128)]
        )

    def forward(self, x: Any, past: Any) -> Any:
        q, k, v = self.qkv(self.norm1(x)).view(1, 1, 3, 4, 32).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).view(1, 1, 128))
        return x + self.down(F.gelu(self.up(self.norm2(x)))), (k, v)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(jobs.CHARACTERS, 128), nn.Embedding(jobs.CONTEXT, 128)
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(4)), nn.LayerNorm(128)
        self.head = nn.Linear(128, jobs.CHARACTERS)

    def forward(self, token: Any, position: int, cache: Any) -> Any:
        x, grown = self.tokens(token) + self.positions.weight[position], []
        for block, past in zip(self.blocks, cache):
            x, present = block(x, past)
            grown.append(present)
        return self.head(self.norm(x)), grown


def gpt() -> Run:
    return jobs.generating(_serving(GPT()), [None] * 4)


class Listener(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv1d(jobs.BANDS, 64, 5, 2, 2), nn.Conv1d(64, 96, 3, 1, 1)
        self.gru, self.head = nn.GRU(96, 96, batch_first=True, bidirectional=True), nn.Linear(192, 30)

    def forward(self, x: Any) -> Any:
        x = F.max_pool1d(self.second(self.first(x).relu()).relu(), 2)
        return self.head(self.gru(x.transpose(1, 2))[0]).log_softmax(-1)


def listener() -> Run:
    return _serving(Listener())


def export_distilgpt2(path: str) -> None:
    """It takes a token, its position, and each block's keys and values; it gives the logits, and those grown."""
    import transformers

    class WithPast(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

        def forward(self, ids: Any, positions: Any, past: list[Any]) -> Any:
            cache = transformers.DynamicCache()
            for block in range(jobs.GPT2_BLOCKS):
                cache.update(past[2 * block], past[2 * block + 1], block)
            logits = self.model(ids, position_ids=positions, past_key_values=cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    past = [torch.zeros(1, jobs.GPT2_HEADS, 5, jobs.GPT2_FEATURES) for _ in range(2 * jobs.GPT2_BLOCKS)]
    example, free = (
        (torch.tensor([[7]]), torch.tensor([[5]]), past),
        [{2: torch.export.Dim("past", min=0, max=1023)}] * len(past),
    )
    torch.onnx.export(WithPast().eval(), example, path, dynamic_shapes=(None, None, free), external_data=False)


def _export(model: nn.Module, result: str, path: str, free: dict[int, str], **examples: Any) -> None:
    """With the exporter whose graphs ONNX Runtime's own tools know best."""

    class Plain(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(examples, inputs)))[result]

    settings = dict(input_names=[*examples], dynamic_axes=dict.fromkeys(examples, free), opset_version=17)
    torch.onnx.export(Plain().eval(), tuple(examples.values()), path, dynamo=False, **settings)


def export_encoder(folder: str, path: str) -> None:
    import transformers

    model, ids = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager"), torch.full((2, 200), 9)
    mask = (torch.arange(200) < torch.tensor([[200], [150]])).long()
    _export(model, "last_hidden_state", path, {0: "batch", 1: "tokens"}, input_ids=ids, attention_mask=mask)


def export_resnet(path: str) -> None:
    import transformers

    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    _export(model, "logits", path, {0: "batch"}, pixel_values=torch.zeros(1, 3, 224, 224))
