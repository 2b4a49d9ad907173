"""A user's DataLoader, plain module and named validation sets, beside the loop that they would write themselves."""

import copy
import os
import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from toys import Denoiser, Points, assert_same_run

import trainlab as tl

X = torch.randn(22, 3, generator=torch.Generator().manual_seed(0))
PAIRS = TensorDataset(X, X.sum(dim=1, keepdim=True))
UNEVEN = [[0, 1, 2, 3, 4, 5, 6], [7], [8, 9, 10], list(range(11, 22))]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def plain_loop(loader, epochs):
    optimizer = torch.optim.AdamW((model := network()).parameters(), 0.01)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            error(model, batch).backward()
            optimizer.step()
    return model.state_dict()


class StopAt(tl.Callback):
    def __init__(self, step, out):
        self.step, self.out = step, out

    def after_step(self, training):
        if training.step == self.step:
            tl.Run(self.out).stop()


class Recorder(tl.Recipe):
    """Notes the numbers in each training batch."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()))
        self.seen = []

    def loss(self, batch):
        if self.training and not tl.progress().is_probe:
            self.seen.append(batch.tolist())
        return (batch.float() - self.mean).square().mean()


def doubled(items):
    return [2 * column for column in torch.utils.data.default_collate(items)]


class Halving(DataLoader):
    def __iter__(self):
        return ((x / 2, y) for x, y in super().__iter__())


LOADERS = {
    "ready-made batches of a subclass": lambda: Halving(PAIRS, batch_size=7),
    "a short last batch": lambda: DataLoader(PAIRS, batch_size=7),
    "drop_last": lambda: DataLoader(PAIRS, batch_size=7, drop_last=True),
    "a batch sampler": lambda: DataLoader(PAIRS, batch_sampler=UNEVEN),
    "collate_fn in workers": lambda: DataLoader(PAIRS, batch_size=5, collate_fn=doubled, num_workers=2),
    "ready-made batches": lambda: DataLoader(PAIRS, batch_size=None, sampler=UNEVEN),
}


@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_trains_a_module_as_a_plain_loop_does(kind, micro_batch, tmp_path):
    loader, model = LOADERS[kind](), network()
    arguments = dict(loss=error, out=tmp_path, epochs=3, lr=0.01, micro_batch=micro_batch)
    if micro_batch and kind.startswith("ready-made"):
        with pytest.raises(ValueError, match="cannot cut"):
            tl.fit(model, loader, **arguments)
        return
    with warnings.catch_warnings(action="error", category=UserWarning):
        run = tl.fit(model, loader, loader, **arguments)
    assert run.step == 3 * len(loader)
    torch.testing.assert_close(run.weights(), plain_loop(loader, 3))
    torch.testing.assert_close(model.state_dict(), run.weights())
    sums = [(error(model, batch).item() * len(batch[0]), len(batch[0])) for batch in loader]
    assert run.latest["valid/loss"] == pytest.approx(sum(s for s, _ in sums) / sum(n for _, n in sums), rel=1e-5)


class Unseeded:
    """Another order in each process and each call."""

    def __iter__(self):
        return iter(random.SystemRandom().sample(UNEVEN, 4))


@pytest.mark.parametrize("shard", [False, True])
def test_two_processes_share_batches_of_any_size(shard, tmp_path):
    """Without sharding, one rank has nothing to do for the batch of one example."""
    loader = DataLoader(PAIRS, batch_sampler=[keys for keys in UNEVEN if len(keys) > shard], num_workers=1)
    valid = {"loader": DataLoader(PAIRS, batch_sampler=Unseeded()), "stream": lambda: iter(PAIRS), "set": PAIRS}
    run = tl.fit(network(), loader, valid, loss=error, out=tmp_path, epochs=2, lr=0.01, processes=2, shard=shard)
    torch.testing.assert_close(run.weights(), plain_loop(loader, 2))
    expected = error(run.load(into=network()), PAIRS.tensors).item()
    assert [run.latest[f"valid/{name}/loss"] for name in valid] == pytest.approx([expected] * 3, rel=1e-5)


def test_samplers_hold(tmp_path):
    weighted = WeightedRandomSampler([0, 9, 0, 1], 400)
    tl.fit(recipe := Recorder(), DataLoader(range(4), 40, sampler=weighted), out=tmp_path / "weighted", epochs=1)
    seen = sum(recipe.seen, [])
    assert set(seen) == {1, 3} and 330 < seen.count(1) < 390

    train, valid = (DataLoader(range(10), 2, sampler=SubsetRandomSampler(part)) for part in ([0, 1, 2, 3], [8, 9]))
    run = tl.fit(recipe := Recorder(), train, valid, out=tmp_path / "split", epochs=6, lr=0)
    epochs = [tuple(a + b) for a, b in zip(recipe.seen[::2], recipe.seen[1::2], strict=True)]
    assert all(sorted(epoch) == [0, 1, 2, 3] for epoch in epochs) and len(set(epochs)) > 1
    assert run.latest["valid/loss"] == (64 + 81) / 2


class Buckets:
    """Counts its own epochs, draws lazily, and gives another number of batches each time."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        for _ in range(2 + self.epoch % 3):
            yield torch.randperm(50)[: random.randint(2, 6)].tolist()


RESUMABLE = {
    "shuffle": lambda: DataLoader(Points(), 16, shuffle=True, generator=torch.Generator(), num_workers=1),
    "set_epoch": lambda: DataLoader(Points(), 16, sampler=DistributedSampler(range(50), 1, 0)),
    "a sampler with a memory": lambda: DataLoader(Points(), batch_sampler=Buckets()),
}


@pytest.mark.parametrize("kind", RESUMABLE)
def test_a_loader_resumes_forks_and_replays_exactly(kind, tmp_path):
    def fit(out, **more):
        return tl.fit(Denoiser(), RESUMABLE[kind](), out=tmp_path / out, steps=14, save_every=6, **more)

    with warnings.catch_warnings(action="error", category=UserWarning):
        unbroken = fit("unbroken")
        assert fit("broken", callbacks=[StopAt(9, tmp_path / "broken")]).step == 9
        assert_same_run(fit("broken"), unbroken)
    replay = unbroken.replay(10, train=RESUMABLE[kind]())
    assert replay.loss == pytest.approx(replay.logged) and len(replay.examples) == len(replay.batches[0])
    assert_same_run(unbroken.fork(tmp_path / "fork", 6, train=RESUMABLE[kind]()), unbroken)


def test_a_sampler_that_does_not_repeat_itself_is_named(tmp_path):
    class Anew:
        def __iter__(self):
            return iter([[0, 1], random.SystemRandom().sample(range(2, 50), 9)])

    tl.fit(Denoiser(), DataLoader(Points(), batch_sampler=Anew()), out=tmp_path, steps=2)
    with pytest.warns(UserWarning, match="sampler of train does not repeat"):
        tl.fit(Denoiser(), DataLoader(Points(), batch_sampler=Anew()), out=tmp_path, steps=3)


def test_workers_get_the_users_data_set_and_init(tmp_path):
    class Opened(list):
        offset = 0

        def __getitem__(self, index):
            return self.offset + 1000 * (os.getpid() == caller)

    def open_it(number):
        torch.utils.data.get_worker_info().dataset.offset = 10 + number

    caller, loader = os.getpid(), DataLoader(Opened(range(8)), 2, num_workers=2, worker_init_fn=open_it)
    tl.fit(recipe := Recorder(), loader, out=tmp_path, steps=4)
    assert recipe.seen == [[10, 10], [11, 11]] * 2


def test_what_conflicts_with_a_loader_is_refused(tmp_path):
    def fit(loader, **more):
        return tl.fit(network(), loader, loss=error, out=tmp_path, steps=2, **more)

    for size in (32, 4):
        with pytest.raises(ValueError, match=f"batch_size={size} conflicts.*batch_size=8"):
            fit(DataLoader(PAIRS, 8), batch_size=size)
    with pytest.raises(ValueError, match="one of 2 parts"):
        fit(DataLoader(PAIRS, sampler=DistributedSampler(PAIRS, 2, 0)))
    with pytest.raises(ValueError, match="yields no batch"):
        fit(DataLoader(PAIRS, 64, drop_last=True))
    with pytest.raises(ValueError, match="drop_last=True"):
        fit(DataLoader(PAIRS, 7), processes=2, shard=True)
    assert not any(tmp_path.iterdir())
    fit(DataLoader(PAIRS, 8, sampler=WeightedRandomSampler([1] * 22, 22)), batch_size=8)
    with pytest.raises(ValueError, match="order of train"):
        fit(DataLoader(PAIRS, 8, sampler=WeightedRandomSampler([1] * 21 + [5], 22)))


def test_a_module_is_treated_as_a_recipe_is(tmp_path):
    class Looks(tl.Callback):
        def on_start(self, training):
            assert training.recipe is model

    with pytest.raises(ValueError, match="loss=function"):
        tl.fit(network(), PAIRS, out=tmp_path / "run", steps=4)
    with pytest.raises(ValueError, match="Leave out loss"):
        tl.fit(Denoiser(), Points(), loss=error, out=tmp_path / "run", steps=4)
    assert tl.check(network(), DataLoader(PAIRS, 8, collate_fn=doubled), loss=error, lr=0.01)

    arguments = dict(out=tmp_path / "run", steps=4, batch_size=4, save_every=2, ema=0.5)
    run = tl.fit(model := network(), PAIRS, loss=error, callbacks=[Looks()], **arguments)
    assert run.directory.record()["recipe"]["class"] == "Sequential"
    loaded = tl.load(run.export(tmp_path / "export", ema=0.5), into=network())
    assert type(loaded) is nn.Sequential and not loaded.training
    torch.testing.assert_close(loaded.state_dict(), run.weights(ema=0.5))

    reopened = tl.Run(run.path).fork(tmp_path / "fork", 2, recipe=network(), loss=error, train=PAIRS, callbacks=[])
    torch.testing.assert_close(reopened.weights(), run.weights())
    assert run.replay(3).loss == pytest.approx(run.history["train/loss"][3])
    with pytest.raises(ValueError, match="code of loss"):
        tl.fit(network(), PAIRS, loss=lambda model, batch: 2 * model(batch[0]).mean(), **arguments)


def test_a_grid_still_gives_its_function_a_choice_named_loss(tmp_path):
    def make(loss):
        function = {"square": error, "mean": lambda model, batch: model(batch[0]).mean()}[loss]
        return tl.Experiment(network(), PAIRS, settings={"loss": function})

    first, second = tl.grid(make, {"loss": ["square", "mean"]}, out=tmp_path, steps=1)
    assert first.latest["train/loss"] != second.latest["train/loss"]


def test_named_validation_sets(tmp_path):
    sets = {"near": torch.zeros(5), "far": torch.full((3,), 4.0)}

    def fit(valid=sets, **more):
        return tl.fit(Recorder(), torch.full((8,), 4.0), valid, lr=0.1, ema=0.5, valid_every=2, **more)

    run = fit(out=tmp_path / "first", steps=20, callbacks=[tl.EarlyStopping(2)])
    assert (run.settings["monitor"], run.find("best"), run.step) == ("valid/near/loss", 2, 6)
    for ema, prefix in ((None, "valid"), (0.5, "valid/ema0.5")):
        mean = run.weights(ema=ema)["mean"].item()
        assert [run.latest[f"{prefix}/{name}/loss"] for name in sets] == pytest.approx([mean**2, (4 - mean) ** 2])
    assert fit(out=tmp_path / "second", steps=6, monitor="valid/far/loss").find("best") == 6
    with pytest.raises(ValueError, match=r"length of valid\['far'\]"):
        fit(sets | {"far": torch.ones(2)}, out=tmp_path / "second", steps=8, monitor="valid/far/loss")
    with pytest.raises(ValueError, match="none of the validation sets"):
        fit(out=tmp_path / "third", steps=6, monitor="valid/other/loss")


def test_previews_come_from_the_average(tmp_path):
    class Shown(Recorder):
        def previews(self, batch):
            return {"mean": tl.Text(f"{self.mean.item():.6f}")}

    experiment = tl.Experiment(Shown(), torch.ones(4), settings=dict(steps=5, lr=0.1, ema=0.9, preview_ema=0.9))
    for name, changes, rate in (("a", {}, 0.9), ("b", {"ema": 0.5}, 0.5), ("c", {"ema": ()}, None)):
        run = copy.deepcopy(experiment).fit(out=tmp_path / name, **changes)
        assert run.previews()[0].path.read_text() == f"{run.weights(ema=rate)['mean'].item():.6f}"
    assert run.weights()["mean"] == tl.Run(tmp_path / "a").weights()["mean"]


def test_a_modules_run_validates_and_predicts_with_any_data(tmp_path):
    sets = {"loader": DataLoader(PAIRS, batch_sampler=UNEVEN, collate_fn=doubled), "stream": lambda: iter(PAIRS)}
    run = tl.fit(network(), PAIRS, sets, loss=error, out=tmp_path, steps=3, batch_size=4, ema=0.5, ema_snapshots=1)
    recorded = {name: value for name, value in run.latest.items() if name.startswith("valid/")}
    assert run.validate(sets) | tl.Run(tmp_path).validate(sets, ema=0.5, into=network(), loss=error) == recorded
    assert run.sweep_ema(lengths=[0.05])[0] == recorded["valid/loader/loss"]
    with pytest.raises(ValueError, match="needs its loss"):
        tl.Run(tmp_path).validate(PAIRS, into=network())

    outputs = run.predict(lambda model, batch: model[0](batch[0]), sets["loader"])
    assert [len(output) for output in outputs] == [len(keys) for keys in UNEVEN]
    torch.testing.assert_close(torch.cat(outputs), run.load(into=network())[0](2 * X))


def experiment():
    valid = {"a": PAIRS, "b": lambda: iter(PAIRS)}
    return tl.Experiment(network(), DataLoader(PAIRS, 7, shuffle=True), valid, {"loss": error, "epochs": 1})


def test_the_command_line_takes_a_module_with_a_loader(tmp_path, call):
    target = f"{__file__}:experiment"
    assert call("check", target, "--json")["stats"]["splits"] == {"train": 22, "valid['a']": 22, "valid['b']": 8}
    trained = call("train", target, "--out", tmp_path, "--preview-ema", 0.5, "--json")
    scores = call("eval", tmp_path, "--recipe", target, "--ema", 0.5, "--json")
    assert trained["step"] == 4 and scores == {
        name: value for name, value in trained["metrics"].items() if "ema" in name
    }


def test_epochs_follow_a_sampler_that_changes_and_counts_them_itself(tmp_path):
    class Curriculum:
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter(range(2 * self.epoch))

        def __len__(self):
            return 2 * self.epoch

    tl.fit(recipe := Recorder(), DataLoader(range(9), 2, sampler=Curriculum()), out=tmp_path, epochs=3)
    assert recipe.seen == [[0, 1], [0, 1], [2, 3], [0, 1], [2, 3], [4, 5]]


def test_a_data_set_that_only_a_worker_can_read(tmp_path):
    class Opened:
        def __len__(self):
            return len(PAIRS)

        def __getitem__(self, index):
            return self.file[index]

    def open_file(worker):
        torch.utils.data.get_worker_info().dataset.file = PAIRS

    loader = DataLoader(Opened(), 8, num_workers=1, worker_init_fn=open_file)
    for epochs in (1, 2):
        run = tl.fit(network(), loader, loader, loss=error, out=tmp_path, epochs=epochs, lr=0.01)
    torch.testing.assert_close(run.weights(), plain_loop(loader, 2))


def test_examples_that_are_only_ever_loaded_one_at_a_time(tmp_path):
    loader = DataLoader([(X[:size], X[:size, :1]) for size in range(1, 12)], batch_size=1)
    for epochs in (1, 2):
        run = tl.fit(network(), loader, loader, loss=error, out=tmp_path, epochs=epochs, lr=0.01)
    torch.testing.assert_close(run.weights(), plain_loop(loader, 2))


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_collator_that_makes_its_generator_late_resumes_exactly(workers, is_stream, tmp_path):
    class Masking:
        """It makes one in each process, as the collators of transformers do when they have a seed."""

        process = None

        def __call__(self, items):
            if self.process != os.getpid():
                self.process, self.generator = os.getpid(), torch.Generator().manual_seed(3)
            return torch.randint(1000, (len(items),), generator=self.generator)

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(10**9))

    def seen(out, steps):
        loader = DataLoader(Endless() if is_stream else range(40), 4, collate_fn=Masking(), num_workers=workers)
        tl.fit(recipe := Recorder(), loader, out=tmp_path / out, steps=steps)
        return recipe.seen

    unbroken = seen("unbroken", 6)
    assert seen("broken", 2) + seen("broken", 6) == unbroken and len(set(map(tuple, unbroken))) == 6


@pytest.mark.parametrize(("micro_batch", "is_weighted", "warns"), [(2, False, 1), (2, True, 0), (None, False, 0)])
def test_a_mean_over_tokens_needs_its_weight_once_batches_are_cut(micro_batch, is_weighted, warns, tmp_path):
    def padded(rows):
        return {"labels": nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)}

    def over_tokens(model, batch):
        labels = batch["labels"]
        loss = nn.functional.cross_entropy(model(labels.clamp(min=0)).mT, labels)
        return tl.Loss(loss, (labels != -100).sum()) if is_weighted else loss

    loader = DataLoader([torch.arange(length) for length in (2, 2, 7, 7)], 4, collate_fn=padded)
    with warnings.catch_warnings(action="ignore"):
        run = tl.fit(nn.Embedding(7, 7), loader, loss=over_tokens, out=tmp_path, steps=3, micro_batch=micro_batch)
    assert ["tl.Loss(loss, weight=n)" in text for text in run.warnings] == [True] * warns


def test_a_compiled_module_keeps_the_plain_ones_names(tmp_path, capsys):
    loader = DataLoader(PAIRS, 11)
    for epochs in (1, 2):
        run = tl.fit(
            torch.compile(network(), backend="eager"), loader, loss=error, out=tmp_path, epochs=epochs, lr=0.01
        )
    torch.testing.assert_close(run.load(into=network()).state_dict(), plain_loop(loader, 2))
    printed = "".join(capsys.readouterr())
    assert "trainable" in printed and "_orig_mod" not in printed


def test_columns_and_lists_of_loaders_are_not_taken_for_examples_in_silence(tmp_path):
    with pytest.raises(ValueError, match="valid holds several loaders.*dict"):
        tl.fit(Recorder(), X, [DataLoader(X), DataLoader(X)], out=tmp_path, steps=1)
    with pytest.warns(UserWarning, match="taken as 2 examples.*TensorDataset"):
        tl.fit(Recorder(), (X, 2 * X), out=tmp_path, steps=1)
