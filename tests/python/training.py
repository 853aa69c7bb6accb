"""Models and data for the Trainer, and the settings that make accelerate shard on a CPU."""

import os

import torch
import transformers
from torch import nn

from models import VOCABULARY, tiny


class SplitHead(nn.Module):
    """A plain module around RoBERTa, which ties two weights and two biases."""

    def __init__(self, seed):
        super().__init__()
        self.model = tiny("roberta", seed)
        self.head = nn.Linear(VOCABULARY, 2)

    def forward(self, input_ids, labels):
        output = self.model(input_ids, labels=labels)
        return {"loss": output.loss + self.head(output.logits).square().mean()}


class AgentConfig(transformers.PretrainedConfig):
    model_type = "agent"


class Agent(transformers.PreTrainedModel):
    """One embedding module under three names, which the class does not declare."""

    config_class = AgentConfig

    def __init__(self, config):
        super().__init__(config)
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(VOCABULARY, 8)})
        self.single_discrete_encoder = self.alias(self.transformer.wte)
        self.multi_discrete_encoder = nn.Sequential(self.alias(self.transformer.wte), nn.Dropout())
        self.head = nn.Linear(8, VOCABULARY)
        self.post_init()

    def alias(self, embedding):
        return embedding

    def get_input_embeddings(self):
        """accelerate would give them an FSDP2 group of their own, which no tie may leave."""
        return None

    def forward(self, input_ids, labels):
        hidden = self.single_discrete_encoder(input_ids) + self.multi_discrete_encoder(input_ids)
        logits = self.head(hidden + self.transformer.wte(input_ids.roll(1, 1)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class ParameterAgent(Agent):
    """One parameter in three modules."""

    def alias(self, embedding):
        other = nn.Embedding(VOCABULARY, 8)
        other.weight = embedding.weight
        return other


def build(kind, seed):
    torch.manual_seed(seed)
    if kind == "wrapper":
        return SplitHead(seed)
    if kind in ("module", "parameter"):
        return (Agent if kind == "module" else ParameterAgent)(AgentConfig())
    return tiny(kind, seed)


def examples(count=20):
    rows = torch.randint(3, VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def arguments(output_dir, **changes):
    usual = {
        "max_steps": 8,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(str(output_dir), **(usual | changes))


def whole_weights(model):
    return {
        name: (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).clone()
        for name, tensor in model.state_dict().items()
    }


def as_launched():
    """Tells accelerate of a process group that no launcher made."""
    rank, size = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)


def allow_fsdp_on_the_cpu():
    """Asked for FSDP on a CPU, accelerate runs DDP without a word."""
    from accelerate.state import AcceleratorState, DistributedType

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    original = AcceleratorState.__init__

    def init(self, *given, fsdp_plugin=None, **named):
        original(self, *given, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = init
