// Predicts a call's time on more cores than there are. Its loops run on one thread, each item is
// timed, and the items are dealt to imaginary threads as the team would take them.
#pragma once

#include <cstdint>

#include "ffi/cpu/runtime/workers.h"

namespace jaxops::cpu {

class Simulation {
 public:
  // A loop inside another stays serial.
  void run(int64_t items, int64_t threads, const Workers::Item& item);

  // How much sooner the loops since the last question would have ended.
  double take_seconds_saved();

 private:
  double saved_ = 0;
  int depth_ = 0;
};

}  // namespace jaxops::cpu
