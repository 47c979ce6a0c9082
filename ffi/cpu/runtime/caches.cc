// Asks the operating system for the sizes of the CPU's caches.
#include "ffi/cpu/runtime/caches.h"

#include <unistd.h>

#include <fstream>
#include <string>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace jaxops::cpu {
namespace {

// Each gives 0 or less for a level that is not reported, as in some virtual machines.
#if defined(__APPLE__)
int64_t system_value(const char* name) {
  int64_t value = 0;  // little-endian, so a 32-bit answer reads correctly too
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

// Those of the performance cores, several of which share an L2.
Caches reported_caches() {
  const int64_t sharers = system_value("hw.perflevel0.cpusperl2");
  return {system_value("hw.perflevel0.l1dcachesize"),
          sharers ? system_value("hw.perflevel0.l2cachesize") / sharers : 0,
          system_value("hw.l3cachesize")};
}
#elif defined(__x86_64__) && defined(_SC_LEVEL1_DCACHE_SIZE)
Caches reported_caches() {
  return {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE),
          sysconf(_SC_LEVEL3_CACHE_SIZE)};
}
#else
// The C library knows the sizes only on x86. Linux lists the instruction cache as entry 1.
Caches reported_caches() {
  const auto bytes = [](const std::string& entry) {
    int64_t kib = 0;
    std::ifstream("/sys/devices/system/cpu/cpu0/cache/index" + entry + "/size") >> kib;
    return kib << 10;
  };
  return {bytes("0"), bytes("2"), bytes("3")};
}
#endif

}  // namespace

Caches detect_caches() {
  const auto [l1, l2, l3] = reported_caches();
  return {l1 > 0 ? l1 : 32 << 10, l2 > 0 ? l2 : 512 << 10, l3 > 0 ? l3 : 16 << 20};
}

}  // namespace jaxops::cpu
