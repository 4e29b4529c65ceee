"""Complete trainings against the published recipes in eager PyTorch, whose times are extrapolated from a sample."""

import torch
from torch import Tensor, nn

import hedgerow
from benchmarks.peers import Update
from benchmarks.timing import print_header, print_row, time_interleaved

SEED, HELD_OUT_STRIKE = 2027, 1.0125


def make_actor_critic_update() -> Update:
    """Return the update for one of an iteration's 30 dates, on 2,048 episodes, excluding simulation and Greeks."""

    def make_network() -> nn.Module:
        layers = [part for inputs in (13, 256, 256) for part in (nn.Linear(inputs, 256), nn.Sigmoid())]
        return nn.Sequential(*layers, nn.Linear(256, 1))

    actor, critic, target = make_network(), make_network(), make_network().requires_grad_(False)
    optimizers = [torch.optim.Adam(part.parameters(), 1e-4, fused=True) for part in (actor, critic)]
    observation, next_observation, price_change = (
        torch.randn(2048, 13),
        torch.randn(2048, 12),
        0.1 * torch.randn(2048, 1),
    )

    def apply_gradients(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def update() -> None:
        holding = actor(observation)
        reward, state = holding * price_change - 0.002 * holding.abs(), torch.cat([holding, next_observation], 1)
        value = critic.requires_grad_()(observation)
        error = (reward + target(state)).detach() - value
        apply_gradients(optimizers[1], ((-error).exp() + error - 1).mean())
        apply_gradients(optimizers[0], (value.detach() - reward - critic.requires_grad_(False)(state)).exp().mean())
        with torch.no_grad():
            torch._foreach_lerp_(list(target.parameters()), list(critic.parameters()), 0.001)

    return update


def make_holder_update() -> Update:
    """Return an update of two 55-unit tanh layers with batch norm on 8,192 of 1,048,576 paths, excluding simulation."""
    layers = [part for inputs in (6, 55) for part in (nn.Linear(inputs, 55), nn.BatchNorm1d(55), nn.Tanh())]
    network, pool = nn.Sequential(*layers, nn.Linear(55, 1)), torch.randn(1 << 20, 7)
    adam = torch.optim.Adam(network.parameters(), 1e-3, fused=True)

    def update() -> None:
        batch = pool[torch.randint(len(pool), (8192,))]
        adam.zero_grad()
        (network(batch[:, :6]) - batch[:, 6:]).square().mean().backward()
        adam.step()

    return update


def main() -> None:
    recipes = time_interleaved({"actor-critic": make_actor_critic_update(), "holder": make_holder_update()}, rounds=3)
    with hedgerow.local() as client:
        study = hedgerow.load_study("heston-family") | {"seed": SEED, "assessment": {"stress": {"paths": 0}}}
        nine_strikes = [study["family"][0] | {"levels": 9}, study["family"][1]]
        family = client.run(study | {"family": nine_strikes})
        max_call = hedgerow.load_study("bermudan-max-call") | {"holder": {"lower_paths": 2, "outer_paths": 2}}
        warm_up = max_call | {"holder": max_call["holder"] | {"updates": 1, "training_paths": 100}}
        client.value_exercise(warm_up)
        holder = client.value_exercise(max_call, seed=SEED).fields

        print_header("A whole training (s)", "Hedgerow", "Published recipe in PyTorch", "Ratio")
        for name, hedgerow_seconds, peer_seconds in (
            ("heston-family", family.fields["trainings"][0]["seconds"], 15_000 * 30 * recipes["actor-critic"]),
            ("bermudan-max-call's holder", holder["training_seconds"], 30_500 * recipes["holder"]),
        ):
            print_row(
                [name, f"{hedgerow_seconds:.1f}", f"{peer_seconds:,.0f}", f"{peer_seconds / hedgerow_seconds:,.0f}"]
            )

        print_header("A strike that training never drew", "The family's quote", "A policy for it alone", "Difference")
        [quote] = family.model.quote({"strike": HELD_OUT_STRIKE})
        single_strike = client.run(study | {"family": None, "book": [study["book"][0] | {"strike": HELD_OUT_STRIKE}]})
        single_strike_price = single_strike.comparison["policy"]["price"]["value"]
        print_row(
            [
                HELD_OUT_STRIKE,
                f"{quote.price:.4f}",
                f"{single_strike_price:.4f}",
                f"{quote.price - single_strike_price:+.4f}",
            ]
        )


if __name__ == "__main__":
    main()
