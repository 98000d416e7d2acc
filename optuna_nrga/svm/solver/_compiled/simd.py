"""SIMD vectors of 16 elements for compiled code, which LLVM maps to the available instructions.

The solver's loops are short, so LLVM's auto-vectorized versions spend their time on alias checks
and scalar remainder loops. Vectors support Python's arithmetic and bitwise operators, and scalar
operands are broadcast. Arrays must be contiguous; they are indexed as flat, without bounds checks.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from optuna_nrga.svm.solver._compiled.jit import define_intrinsic
from optuna_nrga.svm.solver._compiled.records import LANES

_INT32 = ir.IntType(32)
_LANE_INDICES = ir.Constant(ir.VectorType(_INT32, LANES), list(range(LANES)))


class Vector(types.Type):
    """The numba type of `LANES` elements of one dtype."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        llvm_type = ir.VectorType(element_type, LANES)
        super().__init__(manager, vector_type, llvm_type)  # type: ignore[no-untyped-call]


class _CallSite:
    """The arguments and types of one call of an intrinsic, with helpers that emit LLVM IR."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context = context
        self.builder = builder
        self.arguments = arguments
        self.argument_types = signature.args
        self.return_type = signature.return_type
        self.llvm_return_type = context.get_value_type(self.return_type)

    def broadcast_argument(self, index: int, dtype: Any) -> Any:
        """Return argument `index` as a vector. A scalar is first cast to `dtype`."""
        value, value_type = self.arguments[index], self.argument_types[index]
        if isinstance(value_type, Vector):
            return value
        value = self._context.cast(self.builder, value, value_type, dtype)
        undefined = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
        first_lane = self.builder.insert_element(undefined, value, _INT32(0))
        zero_indices = ir.Constant(_LANE_INDICES.type, None)
        return self.builder.shuffle_vector(first_lane, undefined, zero_indices)

    def get_data_pointer(self, index: int = 0) -> Any:
        """Return the data pointer of argument `index`, which is an array."""
        array_class = self._context.make_array(self.argument_types[index])
        return array_class(self._context, self.builder, self.arguments[index]).data

    def get_vector_pointer(self) -> Any:
        """Return a vector pointer to `array[index]`, where those are the first two arguments."""
        pointer = self.builder.gep(self.get_data_pointer(), [self.arguments[1]])
        vector_type = self._context.get_value_type(Vector(self.argument_types[0].dtype))
        return self.builder.bitcast(pointer, vector_type.as_pointer())

    def call_llvm_intrinsic(
        self, name: str, return_type: Any, *arguments: Any, **options: Any
    ) -> Any:
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, arguments, **options)


def _define_instruction(
    infer_return_type: Callable[..., Any],
) -> Callable[[Callable[[_CallSite], Any]], Any]:
    """Return a decorator that turns a function that emits LLVM IR into a numba intrinsic.

    Args:
        infer_return_type: Has the parameters of the instruction, and maps their numba types to
            its return type.
    """

    def decorate(emit: Callable[[_CallSite], Any]) -> Any:
        return define_intrinsic(
            infer_return_type, infer_return_type, lambda *state: emit(_CallSite(*state))
        )

    return decorate


def _get_type_suffix(vector_type: Any) -> str:
    """Return the suffix of an overloaded LLVM intrinsic, such as `v16f32`."""
    return f"v{LANES}{vector_type.element.intrinsic_name}"


@_define_instruction(lambda array, index: Vector(array.dtype))
def load(call: _CallSite) -> Any:
    return call.builder.load(call.get_vector_pointer(), align=4)


@_define_instruction(lambda array, index: array.dtype)
def load_scalar(call: _CallSite) -> Any:
    """Load one element, without the negative-index check that `array[index]` makes."""
    pointer = call.builder.bitcast(call.get_vector_pointer(), call.llvm_return_type.as_pointer())
    return call.builder.load(pointer)


@_define_instruction(lambda array, index, offsets, start: Vector(array.dtype))
def gather(call: _CallSite) -> Any:
    """Load `array[index + offsets[start : start + LANES]]`.

    It uses scalar loads, because on many processors the gather instruction is slower.
    """
    builder = call.builder
    vector = ir.Constant(call.llvm_return_type, ir.Undefined)
    base = builder.gep(call.get_data_pointer(), [call.arguments[1]])
    offsets = builder.gep(call.get_data_pointer(2), [call.arguments[3]])
    for lane in map(_INT32, range(LANES)):
        offset = builder.load(builder.gep(offsets, [lane]))
        vector = builder.insert_element(vector, builder.load(builder.gep(base, [offset])), lane)
    return vector


@_define_instruction(lambda float32_array: types.int64)
def get_alignment_offset(call: _CallSite) -> Any:
    """Return the number of float32 elements before the array's first 64-byte boundary."""
    builder, int64 = call.builder, call.llvm_return_type
    address = builder.ptrtoint(call.get_data_pointer(), int64)
    byte_offset = builder.and_(builder.neg(address), int64(63))
    return builder.lshr(byte_offset, int64(2))


@_define_instruction(lambda array, index, vector: types.void)
def store(call: _CallSite) -> None:
    call.builder.store(call.arguments[2], call.get_vector_pointer(), align=4)


def _branch_on_count(call: _CallSite) -> tuple[Any, Any]:
    """Return a branch on `count >= LANES`, and the lane mask for its else case.

    The branch avoids masked loads and stores, which some processors run one lane at a time.
    """
    count = call.arguments[2]
    is_full = call.builder.icmp_signed(">=", count, count.type(LANES))
    mask = call.builder.icmp_signed("<", _LANE_INDICES, call.broadcast_argument(2, types.int32))
    return call.builder.if_else(is_full, likely=True), mask


@_define_instruction(lambda array, index, count: Vector(array.dtype))
def load_masked(call: _CallSite) -> Any:
    """Load at most `count` lanes, and set the others to zero."""
    vector_type = call.llvm_return_type
    pointer = call.get_vector_pointer()
    branch, mask = _branch_on_count(call)
    result = cgutils.alloca_once(call.builder, vector_type)
    with branch as (full_case, masked_case):
        with full_case:
            call.builder.store(call.builder.load(pointer, align=4), result)
        with masked_case:
            name = f"masked.load.{_get_type_suffix(vector_type)}.p0"
            zeros = ir.Constant(vector_type, None)
            vector = call.call_llvm_intrinsic(name, vector_type, pointer, _INT32(4), mask, zeros)
            call.builder.store(vector, result)
    return call.builder.load(result)


@_define_instruction(lambda array, index, count, vector: types.void)
def store_masked(call: _CallSite) -> None:
    """Store at most `count` lanes."""
    vector = call.arguments[3]
    pointer = call.get_vector_pointer()
    branch, mask = _branch_on_count(call)
    with branch as (full_case, masked_case):
        with full_case:
            call.builder.store(vector, pointer, align=4)
        with masked_case:
            name = f"masked.store.{_get_type_suffix(vector.type)}.p0"
            call.call_llvm_intrinsic(name, ir.VoidType(), vector, pointer, _INT32(4), mask)


@_define_instruction(lambda array, index: types.void)
def prefetch(call: _CallSite) -> None:
    pointer = call.builder.bitcast(call.get_vector_pointer(), cgutils.voidptr_t)
    # The constants select a read access, the highest locality, and the data cache.
    call.call_llvm_intrinsic("prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(3), _INT32(1))


@_define_instruction(lambda scalar: Vector(scalar))
def broadcast(call: _CallSite) -> Any:
    return call.broadcast_argument(0, call.return_type.dtype)


@_define_instruction(lambda: Vector(types.int32))
def get_lane_indices(call: _CallSite) -> Any:
    return _LANE_INDICES


@_define_instruction(lambda float32_vector: Vector(types.float64))
def to_float64(call: _CallSite) -> Any:
    return call.builder.fpext(call.arguments[0], call.llvm_return_type)


@_define_instruction(lambda float64_vector: Vector(types.float32))
def to_float32(call: _CallSite) -> Any:
    return call.builder.fptrunc(call.arguments[0], call.llvm_return_type)


@_define_instruction(lambda float32_vector: Vector(types.int32))
def bitcast_to_int32(call: _CallSite) -> Any:
    return call.builder.bitcast(call.arguments[0], call.llvm_return_type)


@_define_instruction(lambda int32_vector: Vector(types.float32))
def bitcast_to_float32(call: _CallSite) -> Any:
    return call.builder.bitcast(call.arguments[0], call.llvm_return_type)


def _compare_arguments(call: _CallSite, relation: str) -> tuple[Any, Any]:
    """Compare the first two arguments. Return the lane mask, and the second one as a vector."""
    dtype = call.argument_types[0].dtype
    compare = call.builder.fcmp_ordered if dtype in types.real_domain else call.builder.icmp_signed
    right = call.broadcast_argument(1, dtype)
    return compare(relation, call.arguments[0], right), right


@_define_instruction(lambda left, right: left)
def maximum(call: _CallSite) -> Any:
    """Return the lane-wise maximum, like `np.maximum`, but `right` where either is NaN."""
    mask, right = _compare_arguments(call, ">")
    return call.builder.select(mask, call.arguments[0], right)


@_define_instruction(lambda left, right, if_true, if_false: left)
def select_if_less(call: _CallSite) -> Any:
    """Return `np.where(left < right, if_true, if_false)`."""
    mask, _ = _compare_arguments(call, "<")
    if_true = call.broadcast_argument(2, call.return_type.dtype)
    if_false = call.broadcast_argument(3, call.return_type.dtype)
    return call.builder.select(mask, if_true, if_false)


@_define_instruction(lambda left, right: types.int64)
def compare_greater(call: _CallSite) -> Any:
    """Return an integer bit mask of the lanes in which `left > right`."""
    mask, _ = _compare_arguments(call, ">")
    return call.builder.zext(call.builder.bitcast(mask, ir.IntType(LANES)), call.llvm_return_type)


@_define_instruction(lambda integer: types.int64)
def count_set_bits(call: _CallSite) -> Any:
    return call.builder.ctpop(call.arguments[0])


@_define_instruction(lambda vector: vector.dtype)
def reduce_max(call: _CallSite) -> Any:
    vector = call.arguments[0]
    is_float = call.return_type in types.real_domain
    operation = "fmax" if is_float else "smax"
    flags = ("nnan", "nsz") if is_float else ()
    name = f"vector.reduce.{operation}.{_get_type_suffix(vector.type)}"
    return call.call_llvm_intrinsic(name, call.llvm_return_type, vector, fastmath=flags)


@_define_instruction(lambda float_vector: float_vector.dtype)
def reduce_sum(call: _CallSite) -> Any:
    vector, dtype = call.arguments[0], call.llvm_return_type
    name = f"vector.reduce.fadd.{_get_type_suffix(vector.type)}"
    return call.call_llvm_intrinsic(name, dtype, dtype(-0.0), vector, fastmath=("reassoc",))


def _define_operator(function: Any, float_method: str = "", integer_method: str = "") -> None:
    """Overload a binary operator for vectors, with the `IRBuilder` methods of the given names."""

    def infer_return_type(left: Any, right: Any) -> Any:
        vector_types = {operand for operand in (left, right) if isinstance(operand, Vector)}
        return vector_types.pop() if len(vector_types) == 1 else None

    def emit_operation(*state: Any) -> Any:
        call = _CallSite(*state)
        dtype = call.return_type.dtype
        operands = [call.broadcast_argument(index, dtype) for index in (0, 1)]
        if dtype in types.real_domain:
            return getattr(call.builder, float_method)(*operands, flags=("contract",))
        return getattr(call.builder, integer_method)(*operands)

    type_callable(function)(lambda context: infer_return_type)
    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operand_types)(emit_operation)


_define_operator(operator.add, float_method="fadd", integer_method="add")
_define_operator(operator.sub, float_method="fsub", integer_method="sub")
_define_operator(operator.mul, float_method="fmul", integer_method="mul")
_define_operator(operator.truediv, float_method="fdiv")
_define_operator(operator.and_, integer_method="and_")
_define_operator(operator.or_, integer_method="or_")
_define_operator(operator.xor, integer_method="xor")
_define_operator(operator.lshift, integer_method="shl")
_define_operator(operator.rshift, integer_method="ashr")
