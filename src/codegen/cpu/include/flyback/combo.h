// Runs one thread's share of each part of a combo.
#pragma once

#include "flyback/memory.h"

namespace fb {

// The arguments are the number of shares in all, and then for each part its number of work items and its own arguments.
class Shares {
 public:
  using Function = int(void* const* arguments, i64 begin, i64 end, void* scratch);

  Shares(void* const* arguments, i64 begin, i64 end, void* scratch, int parts)
      : next_(arguments + 1),
        total_(read<i64>(arguments[0])),
        begin_(begin),
        end_(end),
        scratch_(scratch),
        stagger_(total_ / parts) {}

  // Out of line, so that `function` is not built a second time inside it.
  __attribute__((noinline)) void run(Function* function, int parts, int arguments_each) {
    for (; parts > 0 && status_ == kOk; --parts, next_ += 1 + arguments_each, phase_ += stagger_) {
      const i64 items = read<i64>(next_[0]);
      const i64 first = item_at(begin_, items);
      const i64 last = item_at(end_, items);
      if (first < last) status_ = function(next_ + 1, first, last, scratch_);
    }
  }

  int status() const { return status_; }

 private:
  // Each part rounds at another place, so that those of a single item fall to different threads.
  i64 item_at(i64 share, i64 items) const {
    if (share == 0) return 0;
    return share == total_ ? items : i64((static_cast<unsigned __int128>(share) * items + phase_) / total_);
  }

  void* const* next_;
  i64 total_;
  i64 begin_;
  i64 end_;
  void* scratch_;
  i64 stagger_;
  i64 phase_ = 0;
  int status_ = kOk;
};

}  // namespace fb
