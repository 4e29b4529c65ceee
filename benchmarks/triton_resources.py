"""Compile the Triton kernels for an H100, which needs no GPU, and print each kernel's resource usage."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import hedgerow
from benchmarks.peers import Problem
from benchmarks.timing import print_header, print_row
from hedgerow_worker.kernels.gpu.kernel import LAUNCH_OPTIONS, build_functions
from hedgerow_worker.kernels.gpu.program import ALIGNED_POINTERS, Geometry, Program
from hedgerow_worker.kernels.recurrence import Recurrence
from hedgerow_worker.kernels.tracing import trace_recurrence
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Mode
from hedgerow_worker.learning.rollout import Rollout
from hedgerow_worker.market.market import Market
from hedgerow_worker.market.simulation import Simulator

H100 = GPUTarget("cuda", 90, 32)


@dataclass(frozen=True)
class Resources:
    """A kernel's resource usage: per thread, except for shared memory.

    Spilled registers are counted in `stack_bytes`. Most of the `instructions` are the loop body for one date.
    """

    registers: int
    stack_bytes: int
    shared_bytes: int
    instructions: int
    uses_tf32: bool


def measure_resources(program: Program, name: str, geometry: Geometry) -> Resources:
    """Compile the kernel `name` of `program` with `geometry` and read its usage from the cubin."""
    parameters = program.parameters[name]
    aligned = {(index,): [["tt.divisibility", 16]] for index, key in enumerate(parameters) if key in ALIGNED_POINTERS}
    source = ASTSource(
        build_functions(program)[name], parameters | {"BLOCK": "constexpr"}, {"BLOCK": geometry.paths}, aligned
    )
    kernel = triton.compile(source, H100, LAUNCH_OPTIONS | {"num_warps": geometry.warps})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    return Resources(int(registers), int(stack), kernel.metadata.shared, code.count(" ;"), "tf32" in kernel.asm["ptx"])


def make_training_recurrence(problem: Problem, engine: str = "volt_time_mlp") -> Recurrence:
    """Return the training recurrence of `engine` for `problem`."""
    config = Config.from_fields(problem.make_config() | {"policy_engine": engine})
    return Rollout.from_config(config).build_recurrence(frozenset(problem.make_arrays()), Mode(training=True))


def generate_programs() -> Iterator[tuple[str, Program]]:
    """Yield the name and Triton program of each benchmarked recurrence."""
    market = Market.parse(hedgerow.load_study("heston-call")["market"])
    for name, recurrence, dtype in [
        ("Width 17", make_training_recurrence(Problem(1, 30, 2, 2, 17)), torch.float32),
        ("Width 32", make_training_recurrence(Problem(1, 30, 2, 2, 32)), torch.float32),
        ("Width 64", make_training_recurrence(Problem(1, 63, 8, 2, 64)), torch.float32),
        ("auto", make_training_recurrence(Problem(1, 30, 5, 2, 32), "auto"), torch.float32),
        ("auto, float64", make_training_recurrence(Problem(1, 30, 5, 2, 32), "auto"), torch.float64),
        ("Heston", Simulator(market, 0, differentiable=True).kernel.recurrence, torch.float64),
    ]:
        yield name, Program(recurrence, trace_recurrence(recurrence, dtype), dtype)


def main(selected_steps: list[str]) -> None:
    sizes = "Registers", "Stack (bytes)", "Shared (bytes)", "Instructions", "TF32"
    print_header("Step", "Kernel", "Paths", "Warps", *sizes)
    for step, program in generate_programs():
        for geometry in program.geometries if step in selected_steps or not selected_steps else ():
            for name in program.parameters:
                print_row(
                    [
                        step,
                        name,
                        geometry.paths,
                        geometry.warps,
                        *vars(measure_resources(program, name, geometry)).values(),
                    ]
                )


if __name__ == "__main__":
    main(sys.argv[1:])
