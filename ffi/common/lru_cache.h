// A thread-safe LRU cache, for plans. An evicted entry stays alive while a call still holds it.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace jaxops {

template <typename Value>
class LruCache {
 public:
  // Everything that the value depends on.
  using Key = std::vector<int64_t>;

  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // `build` runs outside the lock, so two threads may both build; the first to finish is kept.
  template <typename Build>
  std::shared_ptr<const Value> get(const Key& key, Build&& build) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (auto found = find(key)) return found;
    }
    auto built = std::make_shared<const Value>(build());
    const std::lock_guard<std::mutex> lock(mutex_);
    if (auto found = find(key)) return found;
    ++builds_;
    Entries fresh{{key, built}};
    index_.emplace(key, fresh.begin());
    entries_.splice(entries_.begin(), fresh);
    if (entries_.size() > capacity_) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return built;
  }

  size_t size() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return entries_.size();
  }

  size_t builds() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return builds_;
  }

 private:
  using Entries = std::list<std::pair<Key, std::shared_ptr<const Value>>>;

  std::shared_ptr<const Value> find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  const size_t capacity_;
  mutable std::mutex mutex_;
  size_t builds_ = 0;
  Entries entries_;  // most recently used first
  std::map<Key, typename Entries::iterator> index_;
};

}  // namespace jaxops
