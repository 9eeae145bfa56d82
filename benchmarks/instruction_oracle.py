"""How many generated routes the oracle completes: instruction_oracle.py CITY..."""

import sys

import gymnasium

import citynav  # noqa: F401

EPISODES = 300


def measure(city: str) -> None:
    for forward in ("nearest", "central"):
        env = gymnasium.make(
            "citynav/StreetLearn-v0",
            city=city,
            game="incremental_instruction_game",
            observations=["instructions"],
            forward=forward,
            max_reward_per_cone=0.0,
        )
        complete = 0
        for seed in range(EPISODES):
            observation, _ = env.reset(seed=seed)
            unpaid = 1 + 0.5 * observation["instructions"].tobytes().count(b"|")
            terminated = truncated = False
            while not (terminated or truncated):
                _, reward, terminated, truncated, _ = env.step(env.unwrapped.oracle_action())
                unpaid -= reward
            complete += terminated and not unpaid
        print(f"{city}, forward={forward}: every waypoint and the goal in {complete} of {EPISODES}")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        measure(each)
