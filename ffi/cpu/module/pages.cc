// Asks Linux for transparent huge pages, and tunes glibc's malloc to keep freed memory.
#include "ffi/cpu/module/pages.h"

#include <cstdint>

#if defined(__linux__)
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace jaxops::cpu {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;
// By default glibc's malloc comes to reuse smaller blocks, and maps each larger one afresh.
constexpr int kMaxMmapThreshold = 32 << 20;

const uintptr_t kPage = sysconf(_SC_PAGESIZE);
std::atomic<bool> is_keeping{false}, huge_pages{true};

struct AddressRange {
  uintptr_t start, end;
};

// Opened for each use, since a descriptor would still describe the parent after a fork.
struct ProcFile {
  explicit ProcFile(const char* path) : descriptor(open(path, O_RDONLY | O_CLOEXEC)) {}
  ProcFile(const ProcFile&) = delete;
  ~ProcFile() {
    if (descriptor >= 0) close(descriptor);
  }
  const int descriptor;
};

bool is_resident(uintptr_t address) {
  unsigned char state = 0;
  return mincore(reinterpret_cast<void*>(address & -kPage), 1, &state) == 0 && (state & 1);
}

// The large malloc mapping that holds `address`, which is usually XLA's temporary block. The heap
// counts only while malloc keeps large blocks there. The query needs Linux 6.11 or later.
std::optional<AddressRange> large_block_around(uintptr_t address) {
  struct ProcmapQuery {  // as in <linux/fs.h>, whose older copies lack it
    uint64_t size, query_flags, query_addr, vma_start, vma_end, vma_flags, vma_page_size;
    uint64_t vma_offset, inode;
    uint32_t dev_major, dev_minor, vma_name_size, build_id_size;
    uint64_t vma_name_addr, build_id_addr;
  } query{};
  char name[16] = {};  // a file's longer name fails the query
  query.size = sizeof(query);
  query.query_addr = address;
  query.vma_name_addr = reinterpret_cast<uintptr_t>(name);
  query.vma_name_size = sizeof(name);
  const ProcFile maps("/proc/self/maps");
  if (ioctl(maps.descriptor, _IOWR('f', 17, ProcmapQuery), &query) != 0) return {};
  const bool holds_blocks = !name[0] || (is_keeping && std::string_view(name) == "[heap]");
  if (!holds_blocks || query.vma_end - query.vma_start < kMaxMmapThreshold) return {};
  return AddressRange{query.vma_start, query.vma_end};
}

// Covers at least every huge page that the result overlaps. XLA packs tensors side by side, so
// skipping the partial page at each end would leave most of the faults.
void advise_huge_pages(AddressRange result) {
  AddressRange range{result.start & -kHugePage, (result.end + kHugePage - 1) & -kHugePage};
  if (const auto block = large_block_around(result.end - 1)) {
    range = {std::min(block->start, result.start & -kPage), block->end};
  }
  madvise(reinterpret_cast<void*>(range.start), range.end - range.start, MADV_HUGEPAGE);
}

#ifdef __GLIBC__
using Clock = std::chrono::steady_clock;
std::atomic<Clock::time_point> last_checked{};
std::atomic<int64_t> peak_resident{0};  // the most that has stayed resident after a trim
int64_t not_from_malloc = 0;  // resident bytes that malloc does not own, at the last trim()
std::vector<void*> gap_fillers;

// The resident set size, without mapped files.
int64_t resident_bytes() {
  const ProcFile statm("/proc/self/statm");
  char text[128] = {};
  long long pages = 0, of_files = 0;
  if (read(statm.descriptor, text, sizeof(text) - 1) > 0) {
    std::sscanf(text, "%*s %lld %lld", &pages, &of_files);
  }
  return (pages - of_files) * int64_t(kPage);
}

struct MallocStats {  // struct mallinfo2, which older headers lack
  size_t size, free_chunks, fast_chunks, mappings, mapped, unused, fast, in_use, free, top;
};

// glibc's own counts, which stay zero if another allocator has taken its place, and before 2.33.
MallocStats malloc_statistics() {
  static const auto count = [] {
    void* glibc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<MallocStats (*)()>(glibc ? dlsym(glibc, "mallinfo2") : nullptr);
  }();
  return count ? count() : MallocStats{};
}

int64_t resident_and_not_in_use() {
  const MallocStats now = malloc_statistics();
  return resident_bytes() - int64_t(now.in_use + now.mapped);
}

void trim() {
  malloc_trim(0);
  not_from_malloc = resident_and_not_in_use();
}

// malloc uses a free gap in its heap in preference to mmap, and never returns that memory when it
// is freed. So the large gaps are allocated and left untouched, which costs only address space.
void fill_heap_gaps() {
  const MallocStats before = malloc_statistics();
  const uintptr_t end = reinterpret_cast<uintptr_t>(sbrk(0));
  for (size_t left = before.free, bytes = left; bytes >= kMaxMmapThreshold;) {
    void* block = std::malloc(bytes);
    if (block && end - reinterpret_cast<uintptr_t>(block) <= before.size) {
      gap_fillers.push_back(block);
      bytes = std::min(bytes, left -= bytes);
    } else {
      std::free(block);
      bytes -= bytes / 4;
    }
  }
}

// A kept block can become unusable: a small allocation splits it, or the next run is on a thread
// with another arena. So all free memory is released before the process grows past its earlier
// peak.
void bound_kept_memory() {
  const Clock::time_point now = Clock::now();
  if (now - last_checked.load() < std::chrono::milliseconds(1)) return;
  last_checked = now;
  const int64_t needed = peak_resident;
  if (resident_bytes() <= needed + needed / 16 + kMaxMmapThreshold) return;
  malloc_trim(0);
  peak_resident = std::max(needed, resident_bytes());
}
#endif

}  // namespace

void set_huge_pages(bool wanted) { huge_pages = wanted; }

void prepare_pages(const Tensor& result) {
  if (result.bytes() < int64_t(kHugePage / 4)) return;
#ifdef __GLIBC__
  if (is_keeping) bound_kept_memory();
#endif
  if (!huge_pages) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result.data), end = start + result.bytes();
  // Not the last page, which may hold malloc's own records.
  if (is_resident(end - kPage - 1) && is_resident(start + result.bytes() / 2)) return;
  advise_huge_pages({start, end});
}

}  // namespace jaxops::cpu
#else
void jaxops::cpu::set_huge_pages(bool) {}
void jaxops::cpu::prepare_pages(const Tensor&) {}
#endif

namespace jaxops::cpu {

#ifdef __GLIBC__
bool can_keep_memory() { return malloc_statistics().size > 0; }

void set_keeping_memory(bool keeping) {
  // Any mallopt stops glibc adapting its thresholds for good, so they get the values it adapts to.
  constexpr int kDefaultMaxMappings = 65536;
  mallopt(M_MMAP_THRESHOLD, kMaxMmapThreshold);
  mallopt(M_TRIM_THRESHOLD, keeping ? -1 : 2 * kMaxMmapThreshold);
  mallopt(M_MMAP_MAX, keeping ? 0 : kDefaultMaxMappings);
  for (void* filler : std::exchange(gap_fillers, {})) std::free(filler);
  trim();
  if (!keeping) fill_heap_gaps();
  peak_resident = resident_bytes();
  is_keeping = keeping;
}

void trim_surplus(int64_t needed) {
  if (resident_and_not_in_use() - not_from_malloc <= needed + needed / 4 + kMaxMmapThreshold)
    return;
  trim();
  peak_resident = resident_bytes();
}

void trim_free_memory() { malloc_trim(0); }
#else
bool can_keep_memory() { return false; }
void set_keeping_memory(bool) {}
void trim_surplus(int64_t) {}
void trim_free_memory() {}
#endif

}  // namespace jaxops::cpu
