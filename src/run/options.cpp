#include "run/options.h"

#include <charconv>

namespace flyback::run {
namespace {

constexpr int kMostRepeats = 100'000'000;
constexpr int kMostThreads = 1024;

int read_count(std::string_view option, const std::string& text, int most) {
  int count = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1 || count > most) {
    throw UsageError(concat("expected a number from 1 to ", most, " after ", option, ", got '", text, "'"));
  }
  return count;
}

std::uint64_t read_seed(const std::string& text) {
  std::uint64_t seed = 0;
  const char* const end = text.data() + text.size();
  if (const auto read = std::from_chars(text.data(), end, seed); read.ptr != end || read.ec != std::errc()) {
    throw UsageError(concat("expected an unsigned 64-bit number after --seed, got '", text, "'"));
  }
  return seed;
}

}  // namespace

const char* const kUsage =
    "usage: flyback-run MODEL --inputs FILE --outputs FILE [--repeat N] [--device D] [--threads N] [--seed N] "
    "[--verify]\n";

const char* const kHelp = R"(
Runs a bundle that flyback.export wrote. A bundle holds native code: trust it as you would a shared library.

  --inputs FILE   safetensors, with a tensor for each of the model's inputs; an integer is a 0-d int64 tensor
  --outputs FILE  the safetensors to write; it is replaced only if the run succeeds
  --repeat N      run N times, each from the exported state, and print times and peak memory on stderr
  --device D      cpu, cuda or cuda:1; by default cuda:0 if the bundle can run there, and otherwise the CPU
  --threads N     CPU threads; by default OpenMP's number
  --seed N        for the model's random numbers, as torch.manual_seed takes it; by default 0
  --verify        check the weights against their checksums
  --help          print this

The exit status is 0 on success, 1 if the run fails, and 2 for a mistake in the command line.
)";

Options parse_options(std::span<const std::string_view> arguments) {
  Options options;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    const std::string_view name = argument.substr(0, argument.find('='));
    const auto value = [&] {
      std::string_view text;
      if (name != argument) {
        text = argument.substr(name.size() + 1);
      } else if (i + 1 < arguments.size() && !arguments[i + 1].starts_with("--")) {
        text = arguments[++i];
      }
      if (text.empty()) throw UsageError(concat("expected a value after ", name));
      return std::string(text);
    };
    if (argument == "--help" || argument == "-h") {
      options.help = true;
      return options;
    }
    if (argument == "--verify") {
      options.verify = true;
    } else if (name == "--inputs") {
      options.inputs = value();
    } else if (name == "--outputs") {
      options.outputs = value();
    } else if (name == "--device") {
      options.device = value();
    } else if (name == "--repeat") {
      options.repeat = read_count(name, value(), kMostRepeats);
    } else if (name == "--seed") {
      options.seed = read_seed(value());
    } else if (name == "--threads") {
      options.threads = read_count(name, value(), kMostThreads);
    } else if (argument.starts_with('-')) {
      throw UsageError(concat("unknown option '", argument, "'"));
    } else if (options.model.empty()) {
      options.model = argument;
    } else {
      throw UsageError(concat("expected one model, got '", options.model, "' and '", argument, "'"));
    }
  }
  if (options.model.empty()) throw UsageError("the model is missing");
  if (options.inputs.empty()) throw UsageError("--inputs is missing");
  if (options.outputs.empty()) throw UsageError("--outputs is missing");
  return options;
}

}  // namespace flyback::run
