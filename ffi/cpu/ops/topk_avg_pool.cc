// Top-k average pooling and its transpose: the mean of each image row's k largest values, for
// several k.
#include "ffi/common/calls/topk_avg_pool.h"

#include "ffi/cpu/batch/row_partition.h"
#include "ffi/cpu/runtime/op.h"
#include "ffi/cpu/runtime/scratch.h"
#include "ffi/cpu/vector/math.h"

namespace jaxops::cpu {
namespace {

// Insertion sort of the columns of a row's largest values, for a vector of channels at once. NaN is
// largest, and of equal values the first ranks higher.
template <typename T>
class InsertionTopK {
 public:
  explicit InsertionTopK(int64_t places) : places_(places), values_(places), columns_(places) {}

  void find(const T* row, int64_t width, int64_t pitch, int64_t lanes) {
    for (int64_t column = 0; column < width; ++column) {
      const V value = load(row + column * pitch, lanes);
      const auto beats = [&](int64_t place) JAXOPS_LAMBDA {
        return ~(value <= values_[place]) & (values_[place] == values_[place]);
      };
      // From the last place up, each beaten value moves down one.
      int64_t place = std::min(column, places_ - 1);
      Index moves = column < places_ ? ~Index{} : beats(place);
      for (; !all_lanes(~moves); --place) {
        const int64_t above = not_negative(place - 1);
        const Index next = place > 0 ? beats(above) : Index{};
        values_[place] = moves ? (next ? values_[above] : value) : values_[place];
        columns_[place] =
            moves ? (next ? columns_[above] : splat(Lane<Index>(column))) : columns_[place];
        moves = next;
      }
    }
  }

  int64_t column(int64_t place, int64_t lane) const { return columns_[place][lane]; }

 private:
  using V = Vec<T>;
  using Index = Mask<V>;

  int64_t places_;
  ScratchBuffer<V> values_;
  ScratchBuffer<Index> columns_;
};

// Radix select, whose time does not grow with k. It turns the values into integers in the same
// order, and finds the k-th largest of those a bit at a time.
template <typename T>
class RadixSelect {
 public:
  explicit RadixSelect(int64_t width) : width_(width), keys_(width) {}

  void read(const T* row, int64_t pitch, int64_t lanes) {
    for (int64_t column = 0; column < width_; ++column) {
      const Vec<T> value = load(row + column * pitch, lanes);
      const Keys bits = bit_cast<Keys>(value);
      const Keys key = bits < 0 ? -(bits & kLargest) : bits;  // which makes the two zeros equal
      keys_[column] = value == value ? key : splat(kLargest);
    }
  }

  // Calls `use(column, chosen)` for every column, with `chosen` true in its k largest's lanes.
  template <typename Use>
  void for_largest(int64_t k, Use&& use) const {
    const Key wanted = Key(std::min(k, width_));
    Keys least = splat(std::numeric_limits<Key>::min());
    for (int bit = 8 * sizeof(Key) - 1; bit >= 0 && k < width_; --bit) {
      const Keys raised = least ^ Key(std::make_unsigned_t<Key>(1) << bit);
      least = count_above(raised - 1) >= wanted ? raised : least;
    }
    Keys ties = wanted - count_above(least);
    for (int64_t column = 0; column < width_; ++column) {
      const Keys tied = (keys_[column] == least) & (ties > 0);
      ties += tied;
      use(column, (keys_[column] > least) | tied);
    }
  }

  // Whether this is faster than an `InsertionTopK` of so many places.
  static bool is_faster(int64_t places, int64_t count_of_ks) {
    return places > int64_t(3 * sizeof(T)) * count_of_ks;
  }

 private:
  using Keys = Mask<Vec<T>>;
  using Key = Lane<Keys>;
  static constexpr Key kLargest = std::numeric_limits<Key>::max();

  Keys count_above(Keys bound) const {
    Keys count{};
    for (int64_t column = 0; column < width_; ++column) count -= keys_[column] > bound;
    return count;
  }

  int64_t width_;
  ScratchBuffer<Keys> keys_;
};

// One image row. `pixels` holds the values, or receives their gradient, which starts as zeros.
template <typename T, bool kTransposed>
void select_row(RadixSelect<T>& selection, const T* x, T* pixels, T* means, const Shape& ks,
                int64_t channels) {
  for (int64_t c = 0; c < channels; c += kLanes<T>) {
    const int64_t lanes = std::min<int64_t>(channels - c, kLanes<T>);
    selection.read(x + c, channels, lanes);
    for (int64_t i = 0; i < ks.rank(); ++i) {
      const auto mean = [&](int64_t lane) -> T& { return means[(c + lane) * ks.rank() + i]; };
      constexpr int64_t kTermsPerSum = 256;  // keeps the rounding error of a long sum small
      Vec<T> share{}, run{}, total{};
      for (int64_t lane = 0; kTransposed && lane < lanes; ++lane)
        share[lane] = mean(lane) / T(ks[i]);
      selection.for_largest(ks[i], [&](int64_t column, Mask<Vec<T>> chosen) JAXOPS_LAMBDA {
        T* pixel = pixels + column * channels + c;
        const Vec<T> value = load(pixel, lanes);
        if constexpr (kTransposed) return store(pixel, chosen ? value + share : value, lanes);
        run += chosen ? value : Vec<T>{};
        if (column % kTermsPerSum == kTermsPerSum - 1) total += std::exchange(run, Vec<T>{});
      });
      for (int64_t lane = 0; !kTransposed && lane < lanes; ++lane)
        mean(lane) = (total[lane] + run[lane]) / T(ks[i]);
    }
  }
}

template <typename T, bool kTransposed>
void run_slice(const TopKCall& call, const ImageSlice& slice) {
  const Shape& ks = call.ks;
  const ImageView& image = kTransposed ? slice.target : slice.source;
  const ImageView& pooled = kTransposed ? slice.source : slice.target;
  const int64_t channels = call.input.channels, width = image.size[2];
  const int64_t places = std::min(width, *std::max_element(ks.begin(), ks.end()));
  const int64_t line = width * channels, results = channels * ks.rank();
  const Stored<T> all_pixels(*call.x), all_means(*call.y), all_ranked(*call.ranked);
  const ScratchBuffer<T> widened(all_pixels.converts(), 2 * line + results);
  const bool selects = RadixSelect<T>::is_faster(places, ks.rank());
  RadixSelect<T> selection(selects ? width : 0);
  InsertionTopK<T> ranking(selects ? 0 : places);
  const ScratchBuffer<double> sums(places + 1);  // sums[p] goes with the first p places
  const auto run_row = [&](const T* x, T* pixels, T* means) {
    if (kTransposed) zero(pixels, line);
    if (selects) return select_row<T, kTransposed>(selection, x, pixels, means, ks, channels);
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t lane = c % kLanes<T>;
      if (lane == 0) ranking.find(x + c, width, channels, channels - c);
      const auto ranked = [&](int64_t place) -> T& {
        return pixels[ranking.column(place, lane) * channels + c];
      };
      T* mean = means + c * ks.rank();
      if constexpr (kTransposed) {
        std::fill_n(sums.data(), places + 1, 0.0);
        for (const int64_t k : ks) sums[std::min(k, places)] += *mean++ / T(k);
        double share = 0;
        for (int64_t place = places; place > 0; --place)
          ranked(place - 1) = T(share += sums[place]);
      } else {
        sums[0] = 0;
        for (int64_t place = 0; place < places; ++place)
          sums[place + 1] = sums[place] + ranked(place);
        for (const int64_t k : ks) *mean++ = T(sums[std::min(k, places)] / double(k));
      }
    }
  };
  for (int64_t row = slice.rows.begin; row < slice.rows.end; ++row) {
    const int64_t start = (image.start + row * width) * channels;
    const Stored<T> x = all_ranked + start, pixels = all_pixels + start;
    const Stored<T> means = all_means + (pooled.start + row) * results;
    if (!pixels.converts()) {
      run_row(x.wide(), pixels.wide(), means.wide());
      continue;
    }
    T *const wide_pixels = &widened[line], *const wide_means = &widened[2 * line];
    x.read(widened.data(), {line});
    kTransposed ? means.read(wide_means, {results}) : pixels.read(wide_pixels, {line});
    run_row(widened.data(), wide_pixels, wide_means);
    kTransposed ? pixels.write(wide_pixels, {line}) : means.write(wide_means, {results});
  }
}

template <bool kTransposed>
void run(const TopKCall& call, const Workers& workers) {
  const auto describe = [&](int64_t i) {
    const Spatial size = checked_size(call.sizes, i);
    return Image{size, {1, size[1], 1}};
  };
  const ImageList images(call.input, call.output, call.sizes.images, {0, call.input.members},
                         describe);
  const RowPartition partition{call.sizes.rank, kTransposed, /*whole_pixels=*/true};
  partition.write(images, call.target(), workers, [&](const ImageSlice& slice) {
    with_wide_type(call.type,
                   [&](auto type) { run_slice<decltype(type), kTransposed>(call, slice); });
  });
}

template <bool kTransposed>
Plan plan(const Call& raw, const Context& context) {
  const TopKCall call(raw, kTransposed);
  const Workers workers = context.workers.for_cost(4 * double(call.x->shape.elements()));
  return {"vector", [=] { run<kTransposed>(call, workers); }};
}

const RegisterOp kForward("topk_avg_pool", plan<false>),
    kGradient("topk_avg_pool_grad", plan<true>);

}  // namespace
}  // namespace jaxops::cpu
