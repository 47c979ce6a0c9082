// Turns a fused loop's program into passes over a tile. Neighbouring cheap steps share a pass, in
// which each hands its result to the next in registers. A value that is the same along each row is
// computed once for the row.
#pragma once

#include <vector>

#include "ffi/common/calls/loop_program.h"

namespace jaxops::cpu {

// One step of a chain, on the value that the chain holds in registers.
struct Instruction {
  // The other codes are `compute(operation, input)`.
  enum Code { kLoad, kStore, kAccumulate, kFirstOperation };

  // The held value is that input of the operation, and is replaced by its result.
  static constexpr int compute(LoopProgram::Operation operation, int input) {
    return kFirstOperation + operation * LoopProgram::kMaxInputs + input;
  }

  int code;
  std::array<int, LoopProgram::kMaxInputs> places;  // of the inputs; a move has only the first
  // An offset in the tile is masked by these, for a tile of several rows and for a tile of one. An
  // input that is the same throughout has 0, so only its first few values take room in the cache.
  std::array<int, LoopProgram::kMaxInputs> masks[2] = {{-1, -1, -1, -1}, {-1, -1, -1, -1}};
};

struct TilePass {
  enum Kind {
    kChain,     // runs the instructions
    kFunction,  // too long to unroll in a chain
    kReduce,    // each row to one value
    kSpread,    // one value along each row
  };

  Kind kind;
  bool per_row;  // a chain or a function then has one value for each row
  LoopProgram::Operation operation;
  int from, to;
  int value;      // the program's number for what a reduction makes
  bool is_brief;  // a spread that only chains read
  std::vector<Instruction> chain = {};
};

// A place holds a tile of values. They are numbered: the operands, the constants, the results, and
// then scratch.
struct TileSchedule {
  std::vector<TilePass> passes;
  int places, first_result;
  // By result: where the values are that are summed along each row, or -1.
  std::vector<int> summed_from;
  // By result: the operands that are still read after it is written.
  std::vector<std::vector<int>> read_later;

  explicit TileSchedule(const LoopProgram& loop);
};

}  // namespace jaxops::cpu
