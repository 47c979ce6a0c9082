// Orders a fused loop's steps and writes, finds the values that need memory, and gives them places.
#include "ffi/cpu/ops/fused_loop/schedule.h"

namespace jaxops::cpu {
namespace {

using Loop = LoopProgram;

// A step of the program, a spread, or the writing of a result. Each but a write makes a new value.
struct Action {
  TilePass::Kind kind;
  bool per_row;
  Loop::Operation operation;
  std::vector<int> inputs;
  int value = -1, result = -1;
  int held_input = -1;  // the one that a chain has in registers already
};

// The values that the results need, each right after the last of its inputs where that can be. The
// deepest input goes first, so that what a short branch makes is used at once.
std::vector<int> depth_first_order(const Loop& loop) {
  std::vector<int> depth(loop.values()), order, waiting;
  for (int value = 0; value < loop.values(); ++value) {
    if (const Loop::LoopStep* step = loop.step_of(value)) {
      for (const int input : step->inputs) depth[value] = std::max(depth[value], depth[input] + 1);
    } else {
      order.push_back(value);
    }
  }
  for (const Loop::Port& result : loop.outputs) waiting.push_back(result.value);
  std::sort(waiting.begin(), waiting.end(), std::greater<>());
  // A value's depth is 0 once it has its turn.
  const auto shallower = [&](int a, int b) { return depth[a] < depth[b]; };
  while (!waiting.empty()) {
    const int value = waiting.back();
    if (depth[value] == 0) {
      waiting.pop_back();
      continue;
    }
    const auto& inputs = loop.step_of(value)->inputs;
    const int deepest = *std::max_element(inputs.begin(), inputs.end(), shallower);
    if (depth[deepest] > 0) {
      waiting.push_back(deepest);
    } else {
      depth[value] = 0;
      order.push_back(value);
    }
  }
  return order;
}

// How a value varies within a tile.
enum class Varies { kNot, kByRow, kEverywhere };

class ActionList {
 public:
  std::vector<Action> actions;
  std::vector<int> summed;  // by result: the value that is summed along each row, or -1

  explicit ActionList(const Loop& loop) : summed(loop.outputs.size(), -1), loop_(loop) {
    for (const Loop::Port& operand : loop.inputs) {
      varies_.push_back(operand.has_columns ? Varies::kEverywhere
                        : operand.has_rows  ? Varies::kByRow
                                            : Varies::kNot);
    }
    varies_.resize(loop.values(), Varies::kNot);
    spread_.assign(loop.values(), -1);
    for (const int value : depth_first_order(loop)) {
      const Loop::LoopStep* step = loop.step_of(value);
      if (step) add_step(*step, value);
      for (size_t i = 0; i < loop.outputs.size(); ++i) {
        if (loop.outputs[i].value == value) add_write(int(i), step && step->reduces());
      }
    }
  }

  int values() const { return int(varies_.size()); }
  bool is_uniform(int value) const { return varies_[value] == Varies::kNot; }
  bool is_spread(int value) const { return value >= loop_.values(); }

  bool only_chains_read(int value) const {
    const auto reads = [=](const Action& action) {
      return action.kind != TilePass::kChain && action.inputs[0] == value;
    };
    return std::none_of(actions.begin(), actions.end(), reads) &&
           !std::count(summed.begin(), summed.end(), value);
  }

 private:
  int across_rows(int value) {
    if (varies_[value] != Varies::kByRow) return value;
    if (spread_[value] < 0) {
      actions.push_back({TilePass::kSpread, false, {}, {value}, spread_[value] = values()});
      varies_.push_back(Varies::kEverywhere);
    }
    return spread_[value];
  }

  void add_step(const Loop::LoopStep& step, int value) {
    std::vector<int> inputs(step.inputs.begin(),
                            step.inputs.begin() + Loop::kInputs[step.operation]);
    Varies most = Varies::kNot;
    for (const int input : inputs) most = std::max(most, varies_[input]);
    // A row of equal values has that value as its maximum, which max(v, v) copies.
    if (step.operation == Loop::kRowMax && most == Varies::kByRow) {
      varies_[value] = most;
      return actions.push_back(
          {TilePass::kChain, true, Loop::kMaximum, {inputs[0], inputs[0]}, value});
    }
    const bool per_row = most == Varies::kByRow && !step.reduces();
    for (int& input : inputs) input = per_row ? input : across_rows(input);
    varies_[value] = per_row || step.reduces() ? Varies::kByRow : Varies::kEverywhere;
    const auto kind = step.reduces()                      ? TilePass::kReduce
                      : Loop::is_function(step.operation) ? TilePass::kFunction
                                                          : TilePass::kChain;
    actions.push_back({kind, per_row, step.operation, inputs, value});
  }

  void add_write(int index, bool is_reduction) {
    const Loop::Port& result = loop_.outputs[index];
    const bool by_row = result.has_rows && !result.has_columns;
    const int value = by_row && is_reduction ? result.value : across_rows(result.value);
    if (by_row && !is_reduction) return void(summed[index] = value);
    actions.push_back({TilePass::kChain, by_row, {}, {value}, -1, index});
  }

  const Loop& loop_;
  std::vector<Varies> varies_;
  std::vector<int> spread_;  // by value that varies by row: its copy along the rows, or -1
};

bool continues_chain(const std::vector<Action>& actions, size_t i) {
  return i > 0 && actions[i].kind == TilePass::kChain && actions[i - 1].kind == TilePass::kChain &&
         actions[i].per_row == actions[i - 1].per_row;
}

// Notes what each action takes from registers. Gives the last that reads each value from memory.
std::vector<int> find_last_reads(ActionList& list) {
  std::vector<int> last_read(list.values(), -1);
  int held = -1;
  for (size_t i = 0; i < list.actions.size(); ++i) {
    Action& action = list.actions[i];
    if (!continues_chain(list.actions, i)) held = -1;
    for (size_t input = 0; input < action.inputs.size(); ++input) {
      if (action.inputs[input] == held && action.held_input < 0) {
        action.held_input = int(input);
      } else {
        last_read[action.inputs[input]] = int(i);
      }
    }
    held = action.result < 0 ? action.value : action.inputs[0];
  }
  for (const int value : list.summed) {
    if (value >= 0) last_read[value] = int(list.actions.size());
  }
  return last_read;
}

}  // namespace

TileSchedule::TileSchedule(const LoopProgram& loop)
    : first_result(int(loop.inputs.size() + loop.constants.size())),
      read_later(loop.outputs.size()) {
  ActionList list(loop);
  const std::vector<int> last_read = find_last_reads(list);
  places = first_result + int(loop.outputs.size());
  std::vector<int> place(list.values(), -1), vacant;
  // A chain may read a spread's first values to the end, so its place is free only after that.
  std::vector<int> vacant_after_pass;
  for (int value = 0; value < first_result; ++value) place[value] = value;

  for (int i = 0; i < int(list.actions.size()); ++i) {
    const Action& action = list.actions[i];
    if (!continues_chain(list.actions, i)) {
      vacant.insert(vacant.end(), vacant_after_pass.begin(), vacant_after_pass.end());
      vacant_after_pass.clear();
    }
    Instruction step{Instruction::compute(action.operation, std::max(action.held_input, 0)), {}};
    for (size_t input = 0; input < step.places.size(); ++input) {
      const int value = action.inputs[input % action.inputs.size()];
      step.places[input] = std::max(place[value], 0);
      if (list.is_uniform(value)) step.masks[0][input] = 0;
      if (list.is_uniform(value) || list.is_spread(value)) step.masks[1][input] = 0;
    }
    const auto vacate = [&] {
      for (const int input : action.inputs) {
        if (input >= first_result && last_read[input] == i && place[input] >= 0)
          (list.is_spread(input) ? vacant_after_pass : vacant)
              .push_back(std::exchange(place[input], -1));
      }
    };
    // A result may take an input's place only where each value stays in its position.
    const bool moves_values = action.kind == TilePass::kReduce || action.kind == TilePass::kSpread;
    if (!moves_values) vacate();
    const bool is_stored =
        action.value >= 0 && (action.kind != TilePass::kChain || last_read[action.value] >= 0);
    if (is_stored) {
      place[action.value] = vacant.empty() ? places++ : vacant.back();
      if (!vacant.empty()) vacant.pop_back();
    }
    vacate();
    const int to = is_stored ? place[action.value] : 0;
    if (!continues_chain(list.actions, i)) {
      passes.push_back({action.kind, action.per_row, action.operation, step.places[0], to,
                        action.value,
                        action.kind == TilePass::kSpread && list.only_chains_read(action.value)});
    }
    if (action.kind != TilePass::kChain) continue;

    std::vector<Instruction>& chain = passes.back().chain;
    if (action.held_input < 0) chain.emplace_back(step).code = Instruction::kLoad;
    if (action.result < 0) {
      chain.push_back(step);
      if (is_stored) chain.push_back({Instruction::kStore, {to}});
      continue;
    }
    const bool adds = !loop.outputs[action.result].has_rows;
    chain.push_back(
        {adds ? Instruction::kAccumulate : Instruction::kStore, {first_result + action.result}});
    for (int operand = 0; operand < int(loop.inputs.size()); ++operand) {
      if (last_read[operand] > i) read_later[action.result].push_back(operand);
    }
  }
  for (const int value : list.summed) summed_from.push_back(value < 0 ? -1 : place[value]);
}

}  // namespace jaxops::cpu
