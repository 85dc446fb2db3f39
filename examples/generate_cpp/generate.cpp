// Continues a text greedily with the distilgpt2 that export.py wrote, with no Python and no libtorch.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <flyback/flyback.hpp>
#include <fstream>
#include <iostream>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace {

using Integers = std::vector<std::int64_t>;
using Vocabulary = std::vector<std::string>;

constexpr DLDevice kCpu{kDLCPU, 0};

Vocabulary read_vocabulary(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  Vocabulary vocabulary;
  for (std::string line; std::getline(file, line);) {
    std::string& token = vocabulary.emplace_back();
    for (std::size_t at = 0; at < line.size(); at += 2) {
      token += static_cast<char>(std::stoi(line.substr(at, 2), nullptr, 16));
    }
  }
  return vocabulary;
}

// Takes the longest token each time. GPT-2's own tokenizer agrees on common words, and may split rare ones otherwise.
Integers tokenize(const std::string& text, const Vocabulary& vocabulary) {
  Integers tokens;
  for (std::size_t at = 0; at < text.size();) {
    std::size_t best = 0;
    std::size_t length = 0;
    for (std::size_t token = 0; token < vocabulary.size(); ++token) {
      const std::string& piece = vocabulary[token];
      if (piece.size() > length && text.compare(at, piece.size(), piece) == 0) {
        best = token;
        length = piece.size();
      }
    }
    if (length == 0) throw std::runtime_error("the vocabulary cannot spell the prompt");
    tokens.push_back(static_cast<std::int64_t>(best));
    at += length;
  }
  return tokens;
}

// One text, with its own key-value cache. Any number of them can share a model.
class Conversation {
 public:
  explicit Conversation(const flyback::Model& model)
      : instance_(model),
        device_(model.device()),
        tokens_input_(model.input_index("input_ids")),
        positions_input_(model.input_index("cache_position")) {}

  // Adds `tokens` to the text, and returns the likeliest to follow.
  std::int64_t extend(Integers tokens) {
    Integers positions(tokens.size());
    std::iota(positions.begin(), positions.end(), length_);
    Integers shape{1, static_cast<std::int64_t>(tokens.size())};
    length_ += shape[1];

    std::vector<DLTensor> inputs(2);
    inputs.at(tokens_input_) = {tokens.data(), kCpu, 2, {kDLInt, 64, 1}, &shape[0], nullptr, 0};
    inputs.at(positions_input_) = {positions.data(), kCpu, 1, {kDLInt, 64, 1}, &shape[1], nullptr, 0};
    const flyback::Tensor logits = device_.device_type == kDLCPU ? run(inputs) : run_on_gpu(inputs);

    const std::int64_t choices = logits.view().shape[logits.view().ndim - 1];
    const float* last = logits.data<float>() + (shape[1] - 1) * choices;
    return std::max_element(last, last + choices) - last;
  }

 private:
  flyback::Tensor run(const std::vector<DLTensor>& inputs) { return std::move(instance_.run(inputs).at(0)); }

  flyback::Tensor run_on_gpu(std::vector<DLTensor> inputs) {
    std::vector<flyback::Tensor> copies;
    for (DLTensor& input : inputs) input = copies.emplace_back(flyback::copy_to(input, device_)).view();
    const flyback::Tensor logits = run(inputs);
    instance_.wait();  // reports a position past the cache's end
    return flyback::copy_to(logits.view(), kCpu);
  }

  flyback::Instance instance_;
  DLDevice device_;
  std::size_t tokens_input_;
  std::size_t positions_input_;
  std::int64_t length_ = 0;
};

void generate(const std::string& folder, const std::string& prompt, int count, const char* device) {
  const Vocabulary vocabulary = read_vocabulary(folder + "/vocabulary.txt");
  flyback_load_options options{};
  options.device = device;
  const flyback::Model model(folder + "/distilgpt2.flyback", options);
  Conversation conversation(model);

  Integers made;
  const auto extend = [&](Integers tokens) {
    made.push_back(conversation.extend(std::move(tokens)));
    std::cout << vocabulary.at(made.back()) << std::flush;
  };
  std::cout << prompt;
  extend(tokenize(prompt, vocabulary));
  const auto start = std::chrono::steady_clock::now();
  for (int step = 1; step < count; ++step) extend({made.back()});
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

  std::cout << "\n\ntokens:";
  for (const std::int64_t token : made) std::cout << ' ' << token;
  std::cout << '\n';
  if (count > 1) std::cout << (count - 1) / seconds.count() << " tokens a second after the first\n";
}

}  // namespace

int main(int argc, char** argv) {
  const int count = argc > 3 ? std::atoi(argv[3]) : 40;
  if (argc < 3 || argc > 5 || *argv[2] == '\0' || count < 1) {
    std::cerr << "usage: generate FOLDER PROMPT [NEW_TOKENS [cpu|cuda]]\n";
    return 2;
  }
  try {
    generate(argv[1], argv[2], count, argc > 4 ? argv[4] : nullptr);
  } catch (const std::exception& error) {
    std::cerr << "\ngenerate: " << error.what() << '\n';
    return 1;
  }
}
