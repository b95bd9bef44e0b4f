"""Many ranks in one process: what each spends on a save, and that the short cuts change no checkpoint."""

import math
import random
from unittest import mock

import msgspec
import pytest

from benchmarks.crowd import Crowd, Training, together
from tensorkeep.blocks.contents import Request
from tensorkeep.blocks.payload import Draft, Payload
from tensorkeep.catalog.stored import open_record, run_fetcher
from tensorkeep.errors import CheckpointError
from tensorkeep.format import index_view
from tensorkeep.format.index import ROW, START
from tensorkeep.format.record import RNG_PART
from tensorkeep.format.tree import Array, arrays, dict_node
from tensorkeep.team import precedent
from tensorkeep.team.assign import TINY
from tensorkeep.team.team import combined, from_leader, on_all_ranks

SQUAD = 4


@pytest.fixture(autouse=True)
def small_squads_and_no_syncs(monkeypatch):
    monkeypatch.setattr("tensorkeep.team.relay.SQUAD", SQUAD)
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def assignments():
    """Counts how often rank 0 has looked at every array of every rank."""
    with mock.patch.object(precedent, "assign", wraps=precedent.assign) as assign:
        yield assign


def opened(crowd, rank):
    return open_record(crowd.records[0], run_fetcher(crowd.writers[0].storage), rank)


def read_back(crowd, rank, draft):
    """What the rank would resume, by path."""
    contents, found = opened(crowd, rank), {}
    live = {path: draft.payloads[array] for array, path in arrays(draft.tree).items()}
    for array, path in contents.index.paths.items():
        found[path] = bytearray(len(live[path].data))
        contents.check_size(array)
        contents.read([Request(array, memoryview(found[path]), box=live[path].boxes and live[path].boxes[0])])
    return found


def held(draft):
    return {path: draft.payloads[array].data for array, path in arrays(draft.tree).items()}


@pytest.mark.parametrize("stages", [1, 2])
def test_a_later_save_costs_rank_0_little_but_the_index_and_other_ranks_nothing_more(tmp_path, assignments, stages):
    spent = {}
    for ranks, tensors in ((16, 40), (64, 40), (16, 160)):
        training, crowd = Training(ranks, tensors, stages), Crowd(tmp_path / f"{ranks}-{tensors}", ranks)
        assignments.reset_mock()
        for step in (1, 2):
            spent[ranks, tensors] = crowd.save(step, training.draft)
        assert assignments.call_count == 1
        for rank in (0, 5, ranks - 1):
            assert read_back(crowd, rank, draft := training.draft(2, rank)) == held(draft)

    def most_of_others(ranks):
        return max(one.messages for one in spent[ranks, 40][1:]), max(one.nbytes for one in spent[ranks, 40][1:])

    (messages, nbytes), (more_messages, more_bytes) = most_of_others(16), most_of_others(64)
    assert more_messages == messages and more_bytes < 1.02 * nbytes
    exchanges = 6
    assert spent[64, 40][0].messages == 2 * exchanges * (SQUAD - 1 + 64 // SQUAD - 1)
    if stages == 1:  # Each other stage also sends its tree.
        for_each_shard = (spent[16, 160][0].nbytes - spent[16, 40][0].nbytes) / (15 * 120)
        assert for_each_shard <= ROW.size + START.size


def test_a_rank_finds_its_own_boxes_without_listing_the_others(tmp_path):
    training, crowd = Training(32, 40), Crowd(tmp_path, 32)
    crowd.save(1, training.draft)
    with mock.patch.object(index_view, "Shard", wraps=index_view.Shard) as shard:
        assert read_back(crowd, 7, draft := training.draft(1, 7)) == held(draft)
    assert shard.call_count < 2 * training.tensors


class Drifting:
    """A state whose arrays now and then begin or cease to be equal, and whose layout changes."""

    RANKS = 6
    SHARING = ("all", "halves", "none", "all but one")

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.is_uneven = chance.random() < 0.4
        kinds = ("parameter", "buffer", "shard", "replicated shard", "generator")
        self.arrays = {(kind, size): "all" for kind in kinds for size in (2, TINY + 1)}
        self.length, self.plain, self.is_copy = 1, "all", False

    def drift(self):
        chance = self.chance
        apart = [key for key, how in self.arrays.items() if how != "all"]
        if apart and chance.random() < 0.4:
            self.arrays[chance.choice(apart)] = "all"
        elif chance.random() < 0.5:
            self.arrays[chance.choice(list(self.arrays))] = chance.choice(self.SHARING[1:])
        self.length += chance.random() < 0.1
        self.plain = chance.choice(self.SHARING) if chance.random() < 0.15 else self.plain
        self.is_copy ^= chance.random() < 0.1

    def draft(self, step, rank):
        def variant(how):
            return {"all": 0, "halves": rank // 3, "none": rank, "all but one": rank == 4}[how]

        parts, payloads = {"model": {"plain": int(variant(self.plain))}, RNG_PART: {}}, {}

        def add(part, name, seed, size, rows=1, **facts):
            shape = rows, size
            array = Array("uint8", shape, math.prod(shape), shard=0 if "boxes" in facts else None)
            parts.setdefault(part, {})[name] = array
            payloads[array] = Payload(memoryview(random.Random(str(seed)).randbytes(size)), "uint8", **facts)

        for (kind, size), how in self.arrays.items():
            rows = {"shard": self.RANKS, "replicated shard": 2}.get(kind, 1)
            facts = {"boxes": (((rank % rows, 0), (1, size)),)} if rows > 1 else {}
            if kind in ("parameter", "replicated shard"):
                facts |= {"is_parameter": True, "replicated_in": 0}
            seed = step, kind, rank % rows, int(variant(how))
            part = RNG_PART if kind == "generator" else "other" if rows > 1 else "model"
            add(part, f"{kind} {size}", seed, size, rows, **facts)
        add("model", "growing", step, self.length)
        add("model", "average", (step, "buffer", 0, 0) if self.is_copy else (step, "average"), TINY + 1)
        if self.is_uneven:
            add("model", f"expert {rank % 2}", (step, rank % 2), 8)
        return Draft(dict_node({part: dict_node(entries) for part, entries in parts.items()}), payloads)


def test_a_save_that_repeats_an_assignment_stores_what_a_first_save_would(tmp_path, assignments):
    def facts(crowd, state, step):
        root = msgspec.structs.replace(opened(crowd, 0).index.root, tables=[])
        values = [read_back(crowd, rank, state.draft(step, rank)) for rank in range(state.RANKS)]
        trees = [msgspec.json.encode(opened(crowd, rank).index.tree) for rank in range(state.RANKS)]
        return msgspec.json.encode(root), crowd.records[0].dissent, values, trees

    repeats = disputes = 0
    for seed in range(8):
        state, crowd = Drifting(seed), Crowd(tmp_path / str(seed), Drifting.RANKS)
        for step in range(1, 16):
            state.drift()
            assignments.reset_mock()
            crowd.save(step, state.draft)
            disputes += bool(crowd.records[0].dissent)
            if not assignments.called:
                repeats += 1
                (fresh := Crowd(tmp_path / f"{seed}-{step}", state.RANKS)).save(step, state.draft)
                assert facts(crowd, state, step) == facts(fresh, state, step), (seed, step)
    assert repeats > 20 and disputes > 5


@pytest.mark.parametrize("culprit", [0, 2, SQUAD, 2 * SQUAD + 1])
def test_an_error_on_any_rank_reaches_all_and_the_next_exchange_works(culprit):
    def act(team):
        with pytest.raises((CheckpointError, ZeroDivisionError), match="division by zero") as caught:
            on_all_ranks(team, lambda: 1 / (team.rank - culprit))
        assert team.rank == culprit or f"On rank {culprit}:" in str(caught.value)
        assert combined(team, team.rank, sum) == sum(range(team.size))
        assert team.exchange(team.rank, lambda ranks: ranks[::-1]) == team.size - 1 - team.rank
        assert from_leader(team, lambda: team.rank) == 0

    together(2 * SQUAD + 2, act)
