"""Vectors of 16 floats for numba kernels, read from and written to tensors of any float type.

numba has no bfloat16, and its auto-vectoriser does not keep a tile in registers. These few
operations go straight to LLVM, which maps them onto whatever SIMD the machine has.

A kernel takes a tensor as its `data_ptr()`, which costs a tenth of a numpy view, and the type of
its elements as a value from `ELEMENTS`. Nothing checks bounds. numba's cache does not notice a
change to this file: after one, delete the folder's `__pycache__`.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from llvmlite import ir  # type: ignore[import-untyped]
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

ELEMENTS = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0), torch.float16: np.int16(0)}
"""Integers stand in for the two 16-bit floats, which numba lacks."""

# These exist only inside compiled code.
Vector: TypeAlias = Any
Pointer: TypeAlias = Any
Element: TypeAlias = Any

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _words(value: int) -> Any:
    return ir.Constant(_WORDS, [value] * LANES)


def _call(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The address of element `arguments[1]` of a pointer, or of a flattened array."""
    memory = arguments[0]
    if isinstance(signature.args[0], types.Array):
        memory = context.make_array(signature.args[0])(context, builder, memory).data
    return builder.gep(memory, [arguments[1]])


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(_FLOATS, None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _words(0))


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """An address, as a pointer to elements of the same type as `element`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(element)(types.intp, element), generate


@intrinsic
def load(_: Any, memory: Any, index: Any) -> Any:
    """The 16 elements from `index` on, widened to float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = {types.float32: _FLOATS, types.uint16: _SHORTS, types.int16: _HALVES}[memory.dtype]
        address = _address(context, builder, signature, arguments)
        value = builder.load(builder.bitcast(address, stored.as_pointer()), align=2)
        if stored is _SHORTS:
            return builder.bitcast(builder.shl(builder.zext(value, _WORDS), _words(16)), _FLOATS)
        return builder.fpext(value, _FLOATS) if stored is _HALVES else value

    return _VECTOR(memory, types.intp), generate


@intrinsic
def store(_: Any, memory: Any, index: Any, vector: Any) -> Any:
    """Write 16 elements from `index` on, rounding to nearest even."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[2]
        if memory.dtype == types.uint16:
            bits = builder.bitcast(value, _WORDS)
            odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
            rounded = builder.add(bits, builder.add(odd, _words(0x7FFF)))
            value = builder.trunc(builder.lshr(rounded, _words(16)), _SHORTS)
        elif memory.dtype == types.int16:
            value = builder.fptrunc(value, _HALVES)
        address = _address(context, builder, signature, arguments)
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=2)

    return types.void(memory, types.intp, _VECTOR), generate


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """One number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _splat(builder, arguments[0])

    return _VECTOR(types.float32), generate


@intrinsic
def load_splat(_: Any, memory: Any, index: Any) -> Any:
    """One float32 element in every lane, without numba's test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _splat(builder, builder.load(_address(context, builder, signature, arguments)))

    return _VECTOR(memory, types.intp), generate


@intrinsic
def prefetch(_: Any, memory: Any, index: Any) -> Any:
    """Start to bring an element's cache line in from memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        read, into_level_2, data = map(ir.IntType(32), (0, 2, 1))
        operands = [builder.bitcast(address, cgutils.voidptr_t), read, into_level_2, data]
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)

    return types.void(memory, types.intp), generate


def _operation(result: Any, operands: int, emit: Callable[..., Any]) -> Any:
    """A function of one or two vectors, whose instructions `emit(builder, *vectors)` writes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *arguments)

    typed = result(*[_VECTOR] * operands), generate
    return intrinsic((lambda _, a: typed) if operands == 1 else (lambda _, a, b: typed))


def _define_operator(python_operator: Any, instruction: str) -> None:
    # "contract" lets LLVM fuse a multiplication with the addition that follows it.
    apply = _operation(
        _VECTOR, 2, lambda ir, a, b: getattr(ir, instruction)(a, b, "", ["contract"])
    )
    overload(python_operator)(lambda a, b: (lambda a, b: apply(a, b)) if a == _VECTOR else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_sum(builder: Any, a: Any) -> Any:
    total = _call(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), [ir.FloatType()(0), a])
    total.fastmath.add("reassoc")
    return total


def _emit_largest(builder: Any, a: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), [a])


def _emit_power_of_two(builder: Any, a: Any) -> Any:
    exponent = builder.add(builder.fptosi(a, _WORDS), _words(127))
    return builder.bitcast(builder.shl(exponent, _words(23)), _FLOATS)


maximum = _operation(_VECTOR, 2, _emit_maximum)
sum_of_lanes = _operation(types.float32, 1, _emit_sum)
largest_lane = _operation(types.float32, 1, _emit_largest)
_power_of_two = _operation(_VECTOR, 1, _emit_power_of_two)
_round = _operation(_VECTOR, 1, lambda builder, a: _call(builder, "llvm.rint.v16f32", _FLOATS, [a]))


@njit
def exp(x: Vector) -> Vector:
    """e ** x: exactly 0 from −88 down, and no larger than it is at 88."""
    x = maximum(splat(-88), x)
    x = splat(0) - maximum(splat(-88), splat(0) - x)
    whole = _round(x * splat(1 / np.log(2)))
    rest = x - whole * splat(np.log(2))
    series = splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + splat(coefficient)
    return series * _power_of_two(whole)
