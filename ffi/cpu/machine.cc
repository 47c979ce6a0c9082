// Detects the CPU's caches and multiply-add throughput, and converts counts of work to cycles.
#include "ffi/cpu/machine.h"

#include "ffi/cpu/runtime/caches.h"
#include "ffi/cpu/vector/multiply_add.h"

#if JAXOPS_AVX512
#include <cpuid.h>
#elif JAXOPS_BFDOT
#include <sys/auxv.h>
#endif

namespace jaxops::cpu {
namespace {

#define JAXOPS_COST_ENTRY(name, avx512, avx2) {#name, kVectorBytes == 64 ? avx512 : avx2},
constexpr std::pair<const char*, double> kCosts[] = {JAXOPS_COSTS(JAXOPS_COST_ENTRY)};

Machine detect() {
  Machine machine{detect_caches(), 1, 0};
#if JAXOPS_AVX512
  // Zen 4 starts one 512-bit multiply-add in a cycle. Xeons and later Zens start two, but a Xeon's
  // bfloat16 ones are half as frequent, unless it has AMX. These ratios are the makers'.
  unsigned eax, ebx, ecx, edx;
  __cpuid(1, eax, ebx, ecx, edx);
  const bool amd = __builtin_cpu_is("amd"), zen4 = amd && (eax >> 20 & 0xff) == 0xa;
  machine.multiply_add_speed = zen4 ? 1 : 2;
  __cpuid_count(7, 1, eax, ebx, ecx, edx);
  if (eax & 1 << 5) machine.bfloat16_speed = amd ? machine.multiply_add_speed : 1;
  __cpuid_count(7, 0, eax, ebx, ecx, edx);
  if (edx & 1 << 22 && machine.bfloat16_speed > 0) machine.bfloat16_speed = 4;
  machine.multiplies_pairs = amd && machine.bfloat16_speed > 0;
#elif JAXOPS_BFDOT
  constexpr unsigned long kBFloat16 = 1 << 14;  // HWCAP2_BF16, which older headers lack
  machine.multiplies_pairs = getauxval(AT_HWCAP2) & kBFloat16;
#endif
  return machine;
}

const Machine kDetected = detect();

double speed(const Machine& machine, Cost kind) {
  if (kind == Cost::kOnednnPair) return machine.bfloat16_speed > 0 ? machine.bfloat16_speed : 0.1;
  const bool multiplies = kind == Cost::kMultiplyAdd || kind == Cost::kPlaneMultiplyAdd ||
                          kind == Cost::kOnednnMultiplyAdd;
  return multiplies ? machine.multiply_add_speed : 1;
}

const RegisterInfo kCachesInfo("caches", [] {
  const auto kib = [](int64_t bytes) { return std::to_string(bytes >> 10); };
  const auto [l1, l2, l3] = kDetected.caches;
  return kib(l1) + ", " + kib(l2) + " and " + kib(l3) + " KiB";
});

}  // namespace

Machine Machine::of(const Context& context) {
  Machine machine = kDetected;
  if (context.caches.l1) machine.caches = context.caches;
  if (context.forced_kernel == "pairs") {
    machine.multiplies_pairs |= !kHasPairInstruction || machine.bfloat16_speed > 0;
  } else if (!context.forced_kernel.empty() && context.forced_kernel != "own") {
    machine.multiplies_pairs = false;
  }
  return machine;
}

double Machine::cycles(const Work& work) const {
  double total = 0;
  for (int i = 0; i < int(Cost::kCount); ++i) {
    total += work[i] * kCosts[i].second / speed(*this, Cost(i));
  }
  return total;
}

std::vector<std::pair<const char*, double>> Machine::itemise(const Work& work) const {
  std::vector<std::pair<const char*, double>> items;
  for (int i = 0; i < int(Cost::kCount); ++i) {
    if (work[i] > 0) items.emplace_back(kCosts[i].first, work[i] / speed(*this, Cost(i)));
  }
  return items;
}

}  // namespace jaxops::cpu
