// What a library has prepared for each problem, shared among threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace flyback {

// When it is full, the value that was used longest ago goes. A value lives on while a caller holds it.
template <class Key, class Value>
class BoundedCache {
 public:
  explicit BoundedCache(std::size_t capacity) : capacity_(capacity) {}

  // `make` returns a shared pointer. It runs without the lock, so two threads may both make a value, and one is kept.
  template <class Make>
  std::shared_ptr<Value> find(const Key& key, Make make) {
    std::unique_lock lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      lock.unlock();
      const std::shared_ptr<Value> made = make();
      lock.lock();
      if (entries_.size() >= capacity_) drop_oldest();
      found = entries_.try_emplace(key, Entry{made, 0}).first;
    }
    found->second.last_use = ++uses_;
    return found->second.value;
  }

 private:
  struct Entry {
    std::shared_ptr<Value> value;
    std::uint64_t last_use;
  };

  void drop_oldest() {
    auto oldest = entries_.begin();
    for (auto entry = oldest; entry != entries_.end(); ++entry) {
      if (entry->second.last_use < oldest->second.last_use) oldest = entry;
    }
    entries_.erase(oldest);
  }

  std::size_t capacity_;
  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::uint64_t uses_ = 0;
};

}  // namespace flyback
