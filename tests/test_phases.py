"""Several optimisers, supplied gradients and frozen helpers, all on the one loop."""

import copy

import pytest
import torch
from torch import nn
from toys import Denoiser, Points, assert_close_weights, assert_same_run, fit_until

import trainlab as tl


class Gan(Denoiser):
    def __init__(self, norm=nn.Identity, every=1):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(4, 8, bias=False), norm(8), nn.Tanh(), nn.Linear(8, 1))
        self.every = every

    def loss(self, real):
        fake = self.net(torch.randn_like(real))
        tl.progress().shared["fake"] = fake.detach()
        return (1 - self.critic(fake)).square().mean()

    def critic_loss(self, real):
        return (1 - self.critic(real)).square().mean() + self.critic(tl.progress().shared["fake"]).square().mean()

    def optimizers(self, lr):
        return {
            "generator": tl.Phase(torch.optim.SGD(self.net.parameters(), lr, momentum=0.5)),
            "critic": tl.Phase(torch.optim.SGD(self.critic.parameters(), lr / 2), self.critic_loss, every=self.every),
        }


def test_a_gan_step_equals_one_written_by_hand(tmp_path):
    class Plain(Gan):
        def loss(self, real):
            tl.progress().shared["fake"] = (fake := self.net.eval()(real.flip(1))).detach()
            return (1 - self.critic(fake)).square().mean()

    real, recipe, hand = Points(10).points, Plain(), Plain().eval()
    run = tl.fit(recipe, real, out=tmp_path, steps=1, batch_size=10, micro_batch=3, lr=0.1)
    fake = hand.net(real.flip(1))
    critic_loss = (1 - hand.critic(real)).square().mean() + hand.critic(fake.detach()).square().mean()
    losses = {hand.net: (0.1, (1 - hand.critic(fake)).square().mean()), hand.critic: (0.05, critic_loss)}
    for net, (lr, loss) in losses.items():
        for parameter, gradient in zip(
            net.parameters(), torch.autograd.grad(loss, list(net.parameters())), strict=True
        ):
            parameter.data -= lr * gradient
    torch.testing.assert_close(recipe.state_dict(), hand.state_dict())
    assert run.history.loc[1, "train/critic/loss"] == pytest.approx(critic_loss.item())


def test_a_gan_is_the_same_on_two_processes(tmp_path):
    settings = dict(steps=6, batch_size=12, micro_batch=4, lr=0.1, log_every=1)
    one, two = (tl.fit(Gan(every=2), Points(), out=tmp_path / str(n), processes=n, **settings) for n in (1, 2))
    assert_close_weights(one, two)
    assert list(two.history["train/critic/lr"].dropna().index) == [2, 4, 6]


def test_a_critic_with_batch_norm_runs_twice_a_step_on_two_ranks_and_resumes(tmp_path, monkeypatch):
    settings = dict(steps=6, batch_size=12, lr=0.1, processes=2)
    whole = tl.fit(Gan(nn.BatchNorm1d), Points(), Points(12), out=tmp_path / "a", **settings)
    fit_until(3, monkeypatch, Gan(nn.BatchNorm1d), Points(), Points(12), out=tmp_path / "b", **settings)
    assert_same_run(tl.fit(Gan(nn.BatchNorm1d), Points(), Points(12), out=tmp_path / "b", **settings), whole)
    assert whole.weights()["critic.1.num_batches_tracked"] == 18


class Reptile(tl.Recipe):
    def __init__(self):
        super().__init__()
        self.net = nn.ParameterList([torch.zeros(())])

    def loss(self, task):
        adapted = copy.deepcopy(self.net)
        inner = torch.optim.SGD(adapted.parameters(), 0.1)
        for _ in range(2):
            inner.zero_grad()
            with torch.enable_grad():
                (value := (adapted[0] - task[0]).square() / 2).backward()
            inner.step()
        return tl.Loss.from_gradients(value, [(p, p - q) for p, q in zip(self.net, adapted, strict=True)])

    def optimizers(self, lr):
        return torch.optim.SGD(self.parameters(), lr)


@pytest.mark.parametrize("processes", [1, 2])
def test_reptile_moves_to_the_mean_of_its_adapted_copies(tmp_path, processes):
    recipe, tasks = Reptile(), torch.tensor([1.0, 3.0])
    tl.fit(recipe, tasks, tasks, out=tmp_path, steps=1, batch_size=2, micro_batch=1, lr=1, processes=processes)
    assert recipe.net[0].item() == pytest.approx(0.19 * 2)


class Sometimes(tl.Recipe):
    """Each example uses one of three parameters; example 2 has no weight and a loss of NaN."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList([torch.ones(()) for _ in range(3)])

    def loss(self, batch):
        index = batch.item()
        return tl.Loss(self.parts[index] / torch.tensor(float(index < 2)), weight=index < 2)

    def optimizers(self, lr):
        return torch.optim.SGD(self.parameters(), lr, weight_decay=1)


def test_ranks_may_use_different_parameters_or_have_nothing_to_count(tmp_path):
    recipe = Sometimes()
    tl.fit(recipe, range(3), out=tmp_path, steps=4, batch_size=3, micro_batch=1, lr=0.5, processes=2)
    assert [p.item() for p in recipe.parts] == pytest.approx([-0.5 + 1.5 / 16, -0.5 + 1.5 / 16, 1])


class Distil(Denoiser):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.again = self.net  # tied

    def frozen_modules(self):
        return [self.teacher]

    def loss(self, batch):
        return (self.net(batch) - self.teacher(batch)).square().mean()


def test_frozen_helpers_are_neither_trained_nor_saved(tmp_path):
    recipe = Distil()
    run = tl.fit(recipe, Points(), Points(9), out=tmp_path, steps=12, ema=0.5)
    torch.testing.assert_close(recipe.teacher.state_dict(), Distil().teacher.state_dict(), rtol=0, atol=0)
    averaged = run.weights(ema=0.5)
    assert {name.split(".")[0] for name in [*run.weights(), *averaged]} == {"net", "again"}
    assert torch.equal(run.load(ema=0.5, into=Distil()).net[0].weight, averaged["net.0.weight"])
    assert tl.fit(recipe, Points(), Points(9), out=tmp_path, steps=13, ema=0.5).step == 13
