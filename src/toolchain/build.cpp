#include "toolchain/build.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <mutex>
#include <optional>
#include <set>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <utility>

#include "support/error.h"
#include "support/interrupt.h"
#include "support/log.h"
#include "support/parallel.h"
#include "toolchain/cache.h"
#include "toolchain/cuda_compiler.h"
#include "toolchain/host_compiler.h"

namespace flyback {
namespace {

// Finds each compiler when a request first needs it, so that one device's kernels do not need the other's tools.
class Compilers {
 public:
  explicit Compilers(const Target& target) : target_(target) {}

  const KernelCompiler& get(Device device) {
    if (device == Device::Cpu) return host_ ? *host_ : host_.emplace(target_.isa);
    FLYBACK_ASSERT(device == Device::Cuda && target_.compute_capability > 0, "the target has no device ", device);
    return cuda_ ? *cuda_ : cuda_.emplace(nvrtc_api(), target_.compute_capability);
  }

 private:
  Target target_;
  std::optional<HostCompiler> host_;
  std::optional<CudaCompiler> cuda_;
};

// Each part carries its length, so that no two requests run together into one key.
std::string cache_key(const KernelCompiler& compiler, const BuildRequest& request) {
  std::string key;
  const auto add = [&key](std::string_view part) { key += concat(part.size(), '\n', part, '\n'); };
  add(compiler.identity());
  add(request.as_ptx ? "ptx" : "binary");
  add(request.source);
  for (const Header& header : request.headers) {
    add(header.name);
    add(header.text);
  }
  return key;
}

// The work for all requests that have one key.
struct Job {
  const std::string* key = nullptr;
  const BuildRequest* request = nullptr;
  const KernelCompiler* compiler = nullptr;
  BuildResult result = {};  // its binary is empty until it is done
  std::error_code store_error = {};
  std::size_t effort = 0;
  bool is_among_many = false;
};

void build(Job& job, const DiskCache& cache) {
  const auto start = std::chrono::steady_clock::now();
  job.result.binary =
      job.is_among_many ? job.compiler->compile_among_many(*job.request) : job.compiler->compile(*job.request);
  const auto time = std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
  log(LogLevel::Timings, concat("built ", job.request->name, " in ", time.count(), " ms"));
  try {
    cache.store(*job.key, job.result.binary);
  } catch (const std::filesystem::filesystem_error& error) {
    job.store_error = error.code();
  }
}

bool load(Job& job, const DiskCache& cache) {
  if (auto binary = cache.load(*job.key)) job.result = {.binary = std::move(*binary), .from_cache = true};
  return job.result.from_cache;
}

// False if another process is building it, as the ranks of one job all start on the same kernels.
bool build_unless_claimed(Job& job, const DiskCache& cache) {
  const Claim claim(cache.folder(), *job.key);
  if (claim.is_granted() && !load(job, cache)) build(job, cache);
  return claim.is_granted();
}

// A process that is stopped keeps its claims, so the wait has an end.
void await_or_build(Job& job, const DiskCache& cache, std::chrono::steady_clock::time_point deadline) {
  while (!build_unless_claimed(job, cache)) {
    if (std::chrono::steady_clock::now() > deadline) return build(job, cache);
    stop_if_interrupted();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

// A template's source is short, and the header that it names is not.
std::size_t effort_of(const BuildRequest& request) {
  std::size_t bytes = request.source.size();
  for (const Header& header : request.headers) {
    if (request.source.find(header.name) != std::string::npos) bytes += header.text.size();
  }
  return bytes;
}

void build_all(std::vector<Job*> jobs, const DiskCache& cache) {
  constexpr std::chrono::seconds kLongestWait{20};
  constexpr std::size_t kFewThreads = 4;
  const std::size_t threads = std::min(usable_processors(), jobs.size());
  for (Job* job : jobs) {
    job->effort = effort_of(*job->request);
    job->is_among_many = threads > kFewThreads;
  }
  std::ranges::sort(jobs, std::greater(), &Job::effort);  // so that no long one starts last
  parallel_for(jobs.size(), threads, [&](std::size_t k) { build_unless_claimed(*jobs[k], cache); });
  std::erase_if(jobs, [](const Job* job) { return !job->result.binary.empty(); });
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  parallel_for(jobs.size(), threads, [&](std::size_t k) { await_or_build(*jobs[k], cache, deadline); });
}

void warn_once(const std::filesystem::path& folder, const std::error_code& error) {
  static std::mutex mutex;
  static std::set<std::filesystem::path> warned;
  if (const std::scoped_lock lock(mutex); !warned.insert(folder).second) return;
  const std::string cause = folder.empty()
                                ? "there is no cache folder, since HOME is not set"
                                : concat("cannot write to the cache in ", folder.string(), " (", error.message(), ")");
  warn(cause + ", so kernels will be built again next time. Set FLYBACK_CACHE_DIR to a writable folder that has room.");
}

}  // namespace

std::vector<BuildResult> build_kernels(const std::vector<BuildRequest>& requests, const Target& target) {
  const DiskCache cache;
  Compilers compilers(target);
  std::unordered_map<std::string, Job> jobs;
  std::vector<const Job*> job_of_request;
  std::vector<Job*> misses;
  for (const BuildRequest& request : requests) {
    const KernelCompiler& compiler = compilers.get(request.device);
    const auto [position, is_new] = jobs.try_emplace(cache_key(compiler, request));
    auto& [key, job] = *position;
    job_of_request.push_back(&job);
    if (!is_new) continue;
    job = {.key = &key, .request = &request, .compiler = &compiler};
    if (!load(job, cache)) misses.push_back(&job);
  }

  build_all(misses, cache);
  for (const Job* job : misses) {
    if (job->store_error) warn_once(cache.folder(), job->store_error);
  }

  std::vector<BuildResult> results;
  results.reserve(requests.size());
  for (const Job* job : job_of_request) results.push_back(job->result);
  return results;
}

}  // namespace flyback
