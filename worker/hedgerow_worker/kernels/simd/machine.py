"""Compile LLVM modules for a processor, and load the result into this process."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm
from llvmlite import ir

from hedgerow_worker.kernels.simd.builder import Geometry


@dataclass(frozen=True)
class Processor:
    """A compilation target: LLVM's triple, CPU name and features, and the size and count of the vector registers."""

    triple: str
    name: str
    features: str
    vector_bytes: int
    registers: int

    @classmethod
    def from_target(cls, triple: str, name: str, features: str) -> Processor:
        """Return the target with the widest vectors that `features` provide."""
        flags = features.split(",")
        if "+avx512f" in flags:
            return cls(triple, name, features, 64, 32)
        if triple.startswith("x86_64"):
            return cls(triple, name, features, 32 if "+avx" in flags else 16, 16)
        return cls(triple, name, features, 16, 32)

    def get_geometry(self, item_bytes: int) -> Geometry:
        """Return the vector geometry for scalars of `item_bytes` bytes."""
        return Geometry(self.vector_bytes, self.registers, item_bytes)

    def _create_machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.name, self.features, opt=3, jit=True)

    def compile(self, module: ir.Module, assembly: bool = False) -> bytes:
        """Optimize `module` and return its object file, or its assembly text if `assembly` is true."""
        machine = self._create_machine()
        parsed = llvm.parse_assembly(str(module), llvm.create_context())
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # The loops are already vectorised and blocked for the register file.
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(parsed, passes)
        return machine.emit_assembly(parsed).encode() if assembly else bytes(machine.emit_object(parsed))

    def load(self, object_file: bytes) -> llvm.ExecutionEngine:
        """Load `object_file`. Its functions stay valid while the returned engine is referenced."""
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._create_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        return engine


@functools.cache
def detect_host() -> Processor:
    """Return the processor that this process runs on."""
    features = llvm.get_host_cpu_features().flatten()
    return Processor.from_target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
