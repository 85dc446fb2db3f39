// flyback-run: runs a bundle on the tensors in a safetensors file.
#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <flyback/flyback.hpp>
#include <fstream>
#include <optional>

#include "run/options.h"
#include "run/tensor_files.h"

namespace flyback::run {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// getrusage() would give the peak of the parent process, if that were higher when it started this one.
std::optional<double> peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (double kibibytes = 0; word == "VmHWM:" && status >> kibibytes) return kibibytes * 1024;
  }
  return std::nullopt;
}

void report(double load_time, std::vector<double> run_times) {
  std::ranges::sort(run_times);
  const std::size_t runs = run_times.size();
  const double median = (run_times[(runs - 1) / 2] + run_times[runs / 2]) / 2;
  std::fprintf(stderr, "load: %.3f ms\nruns: %zu\nmedian: %.4f ms\nleast: %.4f ms\n", load_time, runs, median,
               run_times.front());
  if (const auto peak = peak_resident_bytes()) std::fprintf(stderr, "peak resident memory: %.1f MB\n", *peak / 1e6);
}

void run_model(const Options& options) {
  if (std::error_code ignored; std::filesystem::equivalent(options.model, options.outputs, ignored)) {
    throw UsageError(concat("--outputs would replace the model, ", options.model));
  }
  flyback_load_options load_options{};
  load_options.device = options.device.empty() ? nullptr : options.device.c_str();
  load_options.verify_weights = options.verify ? 1 : 0;
  flyback_run_options run_options{};
  run_options.cpu_threads = options.threads;

  const Clock::time_point load_start = Clock::now();
  const v1::Model model(options.model, load_options);
  v1::Instance instance(model);
  const double load_time = milliseconds_since(load_start);

  Inputs inputs(model, options.inputs);
  std::vector<v1::Tensor> outputs;
  std::vector<double> run_times;
  do {
    if (!run_times.empty()) {
      outputs.clear();
      inputs.restore();
      instance.reset();
      instance.wait();
    }
    instance.seed(options.seed);
    const Clock::time_point start = Clock::now();
    outputs = instance.run(inputs.views(), run_options);
    instance.wait();
    run_times.push_back(milliseconds_since(start));
  } while (std::ssize(run_times) < options.repeat);

  write_results(options.outputs, model, inputs, outputs);
  if (options.repeat > 0) report(load_time, std::move(run_times));
}

}  // namespace
}  // namespace flyback::run

int main(int count, char** arguments) {
  using namespace flyback::run;
  // A limit on file sizes then makes a write fail, and the temporary file is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const Options options =
        parse_options(std::vector<std::string_view>(arguments + std::min(count, 1), arguments + count));
    if (options.help) {
      std::printf("%s%s", kUsage, kHelp);
    } else {
      run_model(options);
    }
    return 0;
  } catch (const UsageError& error) {
    std::fprintf(stderr, "flyback-run: %s\n%s", error.what(), kUsage);
    return 2;
  } catch (const std::bad_alloc&) {
    std::fputs("flyback-run: out of memory\n", stderr);
    return 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "flyback-run: %s\n", error.what());
    return 1;
  }
}
