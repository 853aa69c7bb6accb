"""Real jobs over gloo: every way to shard resumes exactly, in itself and in the others.

Starting ranks is the main cost, so a job works through many layouts, and tests read its results.
"""

import contextlib
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import tiepoint
from checks import assert_same, numbered, on_disk, weights
from models import Tied, tokens, train
from parallel import build, gathered
from ranks import in_processes

LAYOUTS = ["ddp", "zero", "fsdp2", "hsdp", "fsdp2_tp", "fsdp1", "fsdp1_flat", "fsdp1_whole"]
OTHER_LAYOUTS = {
    1: ["plain", "fsdp2"],
    2: ["tp"],
    3: ["fsdp2", "zero", "fsdp1"],
    4: ["hsdp", "fsdp2_tp"],
}


@contextlib.contextmanager
def no_collectives():
    """Every collective numbers itself in its group, so none can pass unseen."""
    groups = list(dist.distributed_c10d._world.pg_map)
    before = [group._get_sequence_number_for_group() for group in groups]
    yield
    assert [group._get_sequence_number_for_group() for group in groups] == before


def train_six_steps(folder):
    results = {}
    with tiepoint.Checkpointer(folder) as ckpt:
        for layout in LAYOUTS:
            model, optimizer, data = build(layout, seed=0)
            train(model, optimizer, range(3), data)
            with no_collectives():
                ckpt.save_async(layout, model, optimizer=optimizer, step=3)
            at_three = gathered(model, optimizer)
            train(model, optimizer, range(3, 6), data)
            results[layout] = {3: at_three, 6: gathered(model, optimizer)}
    return results


def resume_for_three_steps(folder):
    results = {}
    with tiepoint.Checkpointer(folder) as ckpt:
        for layout, device in [*((layout, "cpu") for layout in LAYOUTS), ("fsdp2", "meta")]:
            model, optimizer, data = build(layout, seed=1, device=device)
            with no_collectives():
                step = ckpt.load(layout, model, optimizer=optimizer).info.step
            train(model, optimizer, range(step, 6), data)
            results[layout, device] = gathered(model, optimizer)
    return results


def load_everything(folder, layouts):
    results = {}
    with tiepoint.Checkpointer(folder) as ckpt:
        for layout in layouts:
            for source in LAYOUTS:
                model, optimizer, data = build(layout, seed=1)
                ckpt.load(source, model, optimizer=optimizer)
                results[source, layout] = gathered(model, optimizer)
            # What was loaded is fit to train on, and to be saved again.
            train(model, optimizer, [3], data)
            ckpt.save(f"{layout}-on-{ckpt.world_size}", model, optimizer=optimizer)
    return results


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def uninterrupted(run):
    return in_processes(4, train_six_steps, run)[0]


@pytest.fixture(scope="module")
def resumed(run, uninterrupted):
    return in_processes(4, resume_for_three_steps, run)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_folder_holds_whole_weights_under_plain_names(run, uninterrupted, layout):
    info = next(info for info in tiepoint.open(run).list() if info.name == layout)
    expected = dict(uninterrupted[layout][3]["weights"])
    assert expected.keys() == weights(Tied()).keys()
    assert info.ties == [["embed.weight", "head.weight"]]
    del expected["head.weight"]
    assert_same(on_disk(info), expected)


@pytest.mark.parametrize(
    ("layout", "device"), [*((layout, "cpu") for layout in LAYOUTS), ("fsdp2", "meta")]
)
def test_six_steps_equal_three_a_new_job_and_three_more(uninterrupted, resumed, layout, device):
    assert uninterrupted[layout][6]["state"]["up.weight"]["step"] == 6
    for results in resumed:
        assert_same(results[layout, device], uninterrupted[layout][6])


@pytest.mark.parametrize("world_size", OTHER_LAYOUTS)
def test_every_layout_on_four_ranks_loads_into_the_others(run, uninterrupted, world_size):
    assert "unused" not in uninterrupted["fsdp2"][3]["state"]
    for results in in_processes(world_size, load_everything, run, OTHER_LAYOUTS[world_size]):
        assert len(results) == len(LAYOUTS) * len(OTHER_LAYOUTS[world_size])
        for (source, layout), loaded in results.items():
            assert_same(loaded, uninterrupted[source][3], f"{source} into {layout}")


def around_an_evaluation_pass(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        for layout in ("fsdp2", "fsdp1", "fsdp1_flat", "fsdp1_whole"):
            model, optimizer, data = build(layout, seed=0)
            train(model, optimizer, range(2), data)
            before = ckpt.save(f"{layout}-before", model, optimizer=optimizer)
            with torch.no_grad():
                expected = model(tokens(0))
            after = ckpt.save(f"{layout}-after", model, optimizer=optimizer)
            for path in Path(before.path).rglob("*.safetensors"):
                twin = Path(after.path, path.relative_to(before.path))
                assert path.read_bytes() == twin.read_bytes()

            # The root is still gathered after a pass, and that copy must not outlive a load.
            train(model, optimizer, range(2, 4), data)
            with torch.no_grad():
                model(tokens(0))
                ckpt.load(before, model, optimizer=optimizer)
                assert_same(model(tokens(0)), expected)


def test_an_evaluation_pass_changes_neither_a_save_nor_a_load(folder):
    in_processes(2, around_an_evaluation_pass, folder)


def every_placement(folder):
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    choices = [Replicate(), Shard(0), Shard(1)]
    layouts = [(line, [placement]) for placement in choices]
    layouts += [(grid, list(pair)) for pair in itertools.product(choices, repeat=2)]
    layouts += [
        (line, [_StridedShard(0, split_factor=2)]),
        (line, [_StridedShard(1, split_factor=3)]),
        (grid, [_StridedShard(0, split_factor=2), Shard(0)]),
        (grid, [Shard(0), _StridedShard(0, split_factor=2)]),
        (grid, [_StridedShard(1, split_factor=2), _StridedShard(0, split_factor=3)]),
        (DeviceMesh("cpu", [1, 3]), [Shard(0)]),
    ]
    shapes = [(8, 12), (5, 3), (1, 7), (0, 4)]
    cases = list(itertools.product(shapes, range(len(layouts))))
    wholes = {str(case): numbered(*case[0]) for case in cases}

    def spread(shift, scale):
        return {
            str((shape, index)): distribute_tensor(
                numbered(*shape) * scale, *layouts[index - shift], src_data_rank=None
            )
            for shape, index in cases
        }

    with tiepoint.Checkpointer(folder) as ckpt:
        assert_same(on_disk(ckpt.save("a", spread(0, 1))), wholes)
        destination, expected = spread(5, 0), spread(5, 1)
        ckpt.load("a", destination)
        for name, tensor in destination.items():
            assert_same(tensor.to_local(), expected[name].to_local(), name)

        partial = DTensor.from_local(torch.ones(2), line, [Partial()])
        with pytest.raises(tiepoint.LayoutError, match="'sum' is a DTensor.*redistribute"):
            ckpt.save("b", {"sum": partial})
        # Seven rows held 2/2/2/1, and each rank multiplies its own count by four.
        uneven = DTensor.from_local(torch.ones(1 if ckpt.rank == 3 else 2, 3), line, [Shard(0)])
        with pytest.raises(tiepoint.LayoutError, match="rows"):
            ckpt.save("b", {"rows": uneven})


def test_every_placement_of_a_dtensor_is_saved_and_loaded_in_place(folder):
    in_processes(4, every_placement, folder)


@pytest.mark.parametrize(("data", "tensor"), [(2, 2), (4, 2), (3, 4), (2, 3)])
def test_fsdp2_over_tensor_parallel_is_read_in_the_order_of_its_cuts(data, tensor):
    from tiepoint._adapters.torch.dtensor import axis_runs

    def chunk(rows, count, index):
        chunks = rows.chunk(count)
        return chunks[index] if index < len(chunks) else rows[:0]

    for length, d, t in itertools.product(range(1, 30), range(data), range(tensor)):
        runs = axis_runs(length, [(data, d, tensor), (tensor, t, 1)])
        expected = chunk(chunk(torch.arange(length), tensor, t), data, d)
        assert [row for run in runs for row in run] == expected.tolist()


def other_containers(folder):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec
    from torch.distributed.pipelining import PipelineStage

    def sharded(axis):
        spec = ChunkShardingSpec(axis, ["rank:0/cpu", "rank:1/cpu", "rank:0/cpu"])
        return sharded_tensor.zeros(spec, 6, 3)

    def part_of_whole(shard):
        offsets, sizes = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        return numbered(6, 3)[tuple(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True))]

    with tiepoint.Checkpointer(folder) as ckpt:
        by_rows, by_columns = sharded(0), sharded(1)
        for shard in by_rows.local_shards():
            shard.tensor.copy_(part_of_whole(shard))
        assert_same(on_disk(ckpt.save("sharded", {"w": by_rows})), {"w": numbered(6, 3)})
        ckpt.load("sharded", {"w": by_columns})
        for shard in by_columns.local_shards():
            assert_same(shard.tensor, part_of_whole(shard))

        module = torch.nn.ModuleDict({f"layer{ckpt.rank}": torch.nn.Linear(2, 2, bias=False)})
        stage = PipelineStage(module, ckpt.rank, 2, torch.device("cpu"))
        assert on_disk(ckpt.save("stages", [stage])).keys() == {"layer0.weight", "layer1.weight"}

        model = fully_shard(Tied(), mesh=init_device_mesh("cpu", (2,)))
        optimizer, fresh = (torch.optim.SGD([model.up.weight]) for _ in range(2))
        row_statistics = model.up.weight.detach().new_zeros(10, 1).add_(3)
        optimizer.state[model.up.weight] = {"rows": row_statistics}
        ckpt.save("factored", model.state_dict(), optimizer=optimizer)
        ckpt.load("factored", model, optimizer=fresh)
        restored = fresh.state[model.up.weight]["rows"]
        assert restored.placements == row_statistics.placements
        assert_same(restored.to_local(), row_statistics.to_local())


def test_sharded_tensors_pipeline_stages_and_factored_state(folder):
    in_processes(2, other_containers, folder)


def fsdp1_corners(folder):
    def normed(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

    with tiepoint.Checkpointer(folder) as ckpt:
        precision = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
        model = FullyShardedDataParallel(
            normed(0), device_id=torch.device("cpu"), mixed_precision=precision
        )
        model(numbered(4, 3)).sum().backward()
        ckpt.save("mixed", model)
        plain = normed(1)
        ckpt.load("mixed", plain)
        assert_same(weights(plain), weights(model))
        ckpt.save("other", normed(2))
        ckpt.load("other", model)
        assert_same(weights(model), weights(normed(2)))

        # One parameter has no state, which a flat parameter cannot express.
        model, optimizer, data = build("fsdp2", seed=0)
        train(model, optimizer, [0], data)
        ckpt.save("uneven", model, optimizer=optimizer)
        model, optimizer, _ = build("fsdp1_flat", seed=1)
        with pytest.raises(tiepoint.MismatchError, match="'unused'.*use_orig_params=True"):
            ckpt.load("uneven", model, optimizer=optimizer)

        model, _, _ = build("fsdp1", seed=1)
        with pytest.raises(tiepoint.LayoutError, match="give the FSDP module"):
            ckpt.save("pieces", dict(model.named_parameters()))
        with model.summon_full_params(model), pytest.raises(tiepoint.LayoutError, match="summon"):
            ckpt.save("summoned", model)
        with mock.patch.object(model, "state_dict", side_effect=AssertionError("it gathers")):
            ckpt.save("direct", model)


def test_fsdp1_with_mixed_precision_and_what_it_refuses(folder):
    in_processes(2, fsdp1_corners, folder)
