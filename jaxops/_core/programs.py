"""The programs of fused loops and score loops, which `ffi/common/calls/loop_program.h` decodes."""

import dataclasses
import enum
from typing import NamedTuple


class Operation(enum.IntEnum):
    """Exports store these numbers. Truth is 1 and falsehood is 0."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    MULTIPLY_ADD = 4  # a * b + c
    MAXIMUM = 5
    MINIMUM = 6
    LESS = 7
    LESS_EQUAL = 8
    EQUAL = 9
    NOT_EQUAL = 10
    WHERE = 11  # b if a else c
    NEGATIVE = 12
    ABS = 13
    SQRT = 14
    EXP = 15
    EXPM1 = 16
    LOG = 17
    LOG1P = 18
    TANH = 19
    LOGISTIC = 20
    ERF = 21
    ERFC = 22
    WHERE_LESS = 23  # c if a < b else d
    ROW_SUM = 24  # of the whole row, for each of its values
    ROW_MAX = 25
    ROUND_TO_BFLOAT16 = 26
    ROUND_TO_FLOAT16 = 27
    ROUGH_EXP = 28  # these four need be no more exact than bfloat16
    ROUGH_TANH = 29
    ROUGH_LOGISTIC = 30
    ROUGH_ERFC = 31


REDUCTIONS = Operation.ROW_SUM, Operation.ROW_MAX
ROUNDINGS = {"bfloat16": Operation.ROUND_TO_BFLOAT16, "float16": Operation.ROUND_TO_FLOAT16}
ROUGH = {
    Operation[name]: Operation[f"ROUGH_{name}"] for name in ("EXP", "TANH", "LOGISTIC", "ERFC")
}
MAX_VALUES = MAX_RAGGED_COLUMNS = MAX_REDUCED_COLUMNS = 4096


@dataclasses.dataclass(frozen=True)
class Program:
    """Values are numbered: the operands, the constants, then each step's result.

    Attributes:
      constants: the bits of float32 numbers, as int32, which tell -0 from 0 and compare NaN equal.
      steps: each is an operation and the values that it takes.
      outputs: the value that each result stores or sums. A reduction's result with one column has
        each row's value.
    """

    constants: tuple[int, ...]
    steps: tuple[tuple[Operation, tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def attributes(self) -> dict[str, list[int]]:
        steps = [n for operation, inputs in self.steps for n in (operation, *inputs)]
        return {"constants": [*self.constants], "steps": steps, "outputs": [*self.outputs]}


@dataclasses.dataclass(frozen=True)
class FusedLoop:
    """A program over `(slices, rows, columns)`.

    Attributes:
      size: the rows and the columns.
      shared: for each operand, whether one slice of it serves all.
      results: each result's rows and columns, which are 1 where it is summed.
      aliases: pairs of an operand and the result that may overwrite it.
      ragged: whether a last operand has each image's number of rows. The images, and then the
        spare rows, are the slices, and only arrays without rows have an entry for each.
      slices: if not 0, the slices of a whole array. The aliased ones may then have any shape.
      types: the results', if not all are float32. Only a whole array may be narrower.
    """

    program: Program
    size: tuple[int, int]
    shared: tuple[bool, ...]
    results: tuple[tuple[int, int], ...]
    aliases: tuple[tuple[int, int], ...] = ()
    ragged: bool = False
    slices: int = 0
    types: tuple[str, ...] = ()

    @property
    def result_types(self) -> tuple[str, ...]:
        return self.types or ("float32",) * len(self.results)


class Strided(NamedTuple):
    """Where an array's values lie, as a score loop sees them. Only a matrix has wider lines than 1.

    Attributes:
      strides: for each axis of the loop. It is 0 where the array is repeated or summed.
      stride: along a line.
      capacity: if not 0, it holds only the samples' real rows or columns, and has room for so many.
    """

    offset: int
    width: int
    strides: tuple[int, ...]
    stride: int
    capacity: int = 0

    @property
    def packing(self) -> int:
        """Exports store these numbers: 0 if it is whole, 1 for real rows and 2 for real columns."""
        return self.capacity and (1 if self.strides[-2] else 2)

    @property
    def pitch(self) -> int:
        """A matrix's step from line to line."""
        return sum(self.strides[-2:])


@dataclasses.dataclass(frozen=True)
class ScoreLoop:
    """Products, a program on their results, and products of its outputs.

    Attributes:
      size: `(*batch, rows, columns)`.
      products: how many of the program's first inputs are products.
      operands: two matrices for each of those, with a line for each row and for each column; the
        program's other inputs; and the factor of each result that is a product.
      multiplies: for each result, 1 if it sums a factor's lines, weighted by the output, or 2 if
        those weights may also be rounded to the factor's type.
      samples: for a ragged loop, the strides from the batch's axes to a sample's number. Two last
        operands then have each sample's real rows and columns, and results are 0 elsewhere.
      types: the results', if not all are float32. Only a product may be narrower.
    """

    size: tuple[int, ...]
    program: Program
    products: int
    operands: tuple[Strided, ...]
    results: tuple[Strided, ...]
    multiplies: tuple[int, ...]
    samples: tuple[int, ...] | None = None
    types: tuple[str, ...] = ()

    @property
    def result_types(self) -> tuple[str, ...]:
        return self.types or ("float32",) * len(self.results)

    def axes_of(self, array: Strided) -> list[tuple[int, int]]:
        """Each axis's size and stride, with the lines' last. A stride of 0 has a size of 1."""
        pairs = zip((*self.size, array.width), (*array.strides, array.stride), strict=True)
        return [(size if stride else 1, stride) for size, stride in pairs]
