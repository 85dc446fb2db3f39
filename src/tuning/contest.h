// Builds and times rivals, and remembers the winners in the disk cache.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "compile.h"
#include "plan/trial.h"
#include "toolchain/build.h"
#include "toolchain/cache.h"

namespace flyback {

struct Stopwatch {
  // Names a device. A winner holds for all devices of one name.
  std::function<std::string(Device)> device_name;
  // As time_rivals in runtime/timing.h. An Error from it leaves the default in place.
  std::function<Samples(const Trial&)> time;
};

// The memory that a launch is given, by the hints.
std::int64_t typical_bytes(const Plan& plan, const Launch& launch);

// Throws an Error if the launch takes about as long as starting it does.
void require_large_enough(const Plan& plan, const Launch& launch);

// Rivals at the sizes that a plan was traced with.
class Contest {
 public:
  // The rivals all have this plan's inputs and buffers.
  explicit Contest(const Plan& plan);

  // The first is the default, and one that repeats another is left out. It is an Error if only a run finds their sizes.
  void enter(int candidate, const Compiled& from, std::span<const Step> steps);

  // Lets rivals draw random numbers, though they have reserved none.
  void draw_from_any_seed(const Plan& plan);

  [[nodiscard]] const Trial& trial() const { return trial_; }
  [[nodiscard]] const std::string& key() const { return key_; }

 private:
  friend class Referee;

  void note_size(const Expr& size);
  [[nodiscard]] std::int64_t traced(const Expr& size) const;
  void fix(Expr& size, std::string& identity) const;
  void fix(int& buffer, const Plan& plan, std::string& identity);
  void fix(Launch& launch, const Plan& plan, std::string& identity);
  void fix(MatMul& product, const Plan& plan, std::string& identity);

  std::vector<std::int64_t> sizes_;  // by symbol
  std::vector<bool> is_traced_;      // the others have hints too, but these may break the plan's bounds
  std::vector<int> buffers_;         // the plan's, by the trial's
  Trial trial_;
  std::vector<BuildRequest> requests_;  // by kernel
  std::vector<int> candidates_;         // by rival
  std::set<std::string> identities_;
  std::string key_;
};

struct Outcome {
  std::optional<int> winner;  // its candidate; nothing if the contest could not be held
  std::string note;           // for `explain`
};

class Referee {
 public:
  Referee(const Target& target, const Stopwatch& stopwatch) : target_(target), stopwatch_(stopwatch) {}

  // An outcome for each of `count` contests. An Error from `prepare` says why that one is not held.
  std::vector<Outcome> decide(int count, const std::function<Contest(int)>& prepare);

  int kernels_built = 0;

 private:
  [[nodiscard]] std::string key_of(const Contest& contest) const;
  [[nodiscard]] std::optional<Outcome> recall(const Contest& contest) const;
  void build_together(std::map<int, Contest>& contests);
  void build(const std::vector<BuildRequest>& requests, std::span<std::string* const> binaries);
  void drop_what_fails_to_build(Contest& contest);
  Outcome hold(Contest& contest);

  Target target_;
  const Stopwatch& stopwatch_;
  DiskCache cache_;
};

}  // namespace flyback
