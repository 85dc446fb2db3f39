// Usage: PROGRAM MODEL cpu|cuda. Loads the model, then answers each line of its input. An answer is "= NUMBER".
//
//   bind [FILE DTYPE RANK SIZE...]...   reads the inputs
//   call                                makes one call
//   save FILE                           writes its output
//   latency N                           seconds for a call, of N that are each waited for
//   launch N                            the host's seconds for a call, of N that are not
//   decode N                            seconds for a token, of N; the inputs are a token and its position
//   planned                             bytes of outputs and intermediates

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <limits>
#include <sstream>

#include "runner.h"

namespace flyback::bench {
namespace {

// Fewer than the driver queues. Past that, a launch waits for the GPU, and the host's own time is hidden.
constexpr int kLaunchesInFlight = 500;

template <typename Body>
double seconds(int repeats, Body body) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) body(i);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Compares floats by their bits, which vectorises and serves bfloat16 too.
template <typename Bits>
std::int64_t argmax(const void* logits, std::size_t bytes) {
  const auto rank = [](Bits bits) -> Bits { return bits < 0 ? bits ^ std::numeric_limits<Bits>::max() : bits; };
  const std::span values(static_cast<const Bits*>(logits), bytes / sizeof(Bits));
  Bits best = std::numeric_limits<Bits>::min();
  for (const Bits bits : values) best = std::max(best, rank(bits));
  return std::ranges::find(values, rank(best)) - values.begin();
}

class Harness {
 public:
  Harness(const std::string& path, bool is_gpu) : device_(is_gpu), runner_(load(path, device_)) {}

  double answer(const std::string& line) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    if (command == "bind") return bind(words);
    if (command == "call") return latency(1);
    if (command == "planned") return static_cast<double>(runner_->planned_bytes());
    if (std::string path; command == "save" && words >> std::quoted(path)) return save(path);
    if (int count = 0; words >> count && count > 0) {
      if (command == "latency") return latency(count);
      if (command == "launch") return launch(count);
      if (command == "decode") return decode(count);
    }
    throw std::runtime_error("unknown request: " + line);
  }

 private:
  double bind(std::istream& words) {
    inputs_.clear();
    for (std::string path; words >> std::quoted(path);) {
      Input& input = inputs_.emplace_back();
      std::size_t rank = 0;
      words >> input.dtype >> rank;
      input.sizes.resize(rank);
      for (std::int64_t& size : input.sizes) words >> size;
      std::vector<char> bytes(std::filesystem::file_size(path));
      if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
        throw std::runtime_error("cannot read " + path);
      }
      input.data = device_.allocate(bytes.size());
      device_.copy(input.data, bytes.data(), bytes.size());
      device_.wait();
    }
    runner_->bind(inputs_);
    return 0;
  }

  double save(const std::string& path) {
    const auto output = runner_->output();
    std::ofstream file(path, std::ios::binary);
    if (!file.write(static_cast<const char*>(on_host(output)), std::ssize(output)).flush()) {
      throw std::runtime_error("cannot write " + path);
    }
    return 0;
  }

  double latency(int calls) {
    const auto call = [&](int) {
      runner_->run();
      device_.wait();
    };
    return seconds(calls, call) / calls;
  }

  double launch(int calls) {
    double total = 0;
    for (int left = calls; left > 0; left -= kLaunchesInFlight) {
      total += seconds(std::min(left, kLaunchesInFlight), [&](int) { runner_->run(); });
      device_.wait();
    }
    return total / calls;
  }

  double decode(int tokens) {
    std::int64_t token = 0;
    const auto step = [&](std::int64_t position) {
      device_.copy(inputs_.at(0).data, &token, sizeof token);
      device_.copy(inputs_.at(1).data, &position, sizeof position);
      runner_->run();
      const auto logits = runner_->output();
      const auto choose = device_.is_gpu() ? argmax<std::int16_t> : argmax<std::int32_t>;  // bfloat16 or float32
      token = choose(on_host(logits), logits.size());
    };
    return seconds(tokens, step) / tokens;
  }

  const void* on_host(std::span<const std::byte> bytes) {
    if (!device_.is_gpu()) return bytes.data();
    if (pinned_bytes_ < bytes.size()) {
      pinned_ = device_.allocate_pinned(bytes.size());
      pinned_bytes_ = bytes.size();
    }
    device_.copy(pinned_, bytes.data(), bytes.size());
    device_.wait();
    return pinned_;
  }

  Device device_;
  std::unique_ptr<Runner> runner_;
  std::vector<Input> inputs_;
  void* pinned_ = nullptr;
  std::size_t pinned_bytes_ = 0;
};

void reply(double value) { std::cout << "= " << std::setprecision(17) << value << '\n' << std::flush; }

}  // namespace
}  // namespace flyback::bench

int main(int argc, char** argv) {
  using flyback::bench::reply;
  try {
    if (argc != 3) throw std::runtime_error("expected two arguments: MODEL cpu|cuda");
    flyback::bench::Harness harness(argv[1], std::string(argv[2]) == "cuda");
    reply(0);
    for (std::string line; std::getline(std::cin, line);) reply(harness.answer(line));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
