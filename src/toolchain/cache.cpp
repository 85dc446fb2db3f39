#include "toolchain/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <functional>
#include <system_error>
#include <utility>
#include <vector>

#include "support/error.h"
#include "support/files.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEntriesFolder = "entries";
constexpr std::string_view kPartialFolder = "partial";
constexpr std::string_view kClaimsFolder = "claims";
constexpr std::string_view kTallyFile = "entries.tally";
constexpr std::string_view kEntryExtension = ".flyback-entry";

// A full cache's tally is this long.
constexpr std::uint64_t kTallyLimit = 65'536;

// A different standard library may hash differently, which costs only a miss.
std::size_t hash(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

fs::path entry_path(const fs::path& folder, std::string_view key) {
  return folder / kEntriesFolder / concat(hash(key), kEntryExtension);
}

// An entry is this line, the key and the value.
std::string first_line(std::string_view key, std::string_view value) {
  return concat("flyback-cache-1 ", key.size(), ' ', value.size(), ' ', hash(value), '\n');
}

// An entry's time of change is its last use. The file system's own clock is too coarse to order quick uses.
void mark_used(const fs::path& path) {
  std::error_code ignored;  // A read-only cache still serves hits.
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
}

struct Entry {
  fs::path path;
  std::uint64_t bytes = 0;
  fs::file_time_type last_used;
};

std::vector<Entry> list_entries(const fs::path& folder) {
  std::vector<Entry> entries;
  if (folder.empty()) return entries;
  std::error_code error;
  for (fs::directory_iterator item(folder / kEntriesFolder, error), end; !error && item != end; item.increment(error)) {
    if (item->path().extension() != kEntryExtension) continue;
    std::error_code gone;
    const std::uint64_t bytes = item->file_size(gone);
    if (!gone) entries.push_back({.path = item->path(), .bytes = bytes, .last_used = item->last_write_time(gone)});
  }
  return entries;
}

std::uint64_t total_bytes(const std::vector<Entry>& entries) {
  std::uint64_t total = 0;
  for (const Entry& entry : entries) total += entry.bytes;
  return total;
}

std::uint64_t length_of(const FileDescriptor& file) {
  struct stat status = {};
  return fstat(file.get(), &status) == 0 ? static_cast<std::uint64_t>(status.st_size) : 0;
}

fs::path path_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int open_claim(const fs::path& path) {
  if (path.empty()) return -1;
  try {
    make_private_folders(path.parent_path());
  } catch (const fs::filesystem_error&) {
    return -1;
  }
  return open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW, 0600);
}

}  // namespace

// Unlike flock's, this kind of lock does not pass to a forked child, such as a data loader's worker.
Claim::Claim(const fs::path& folder, std::string_view key)
    : path_(folder.empty() ? folder : folder / kClaimsFolder / concat(hash(key))), file_(open_claim(path_)) {
  struct flock whole{};
  whole.l_type = F_WRLCK;
  is_granted_ = file_.get() < 0 || fcntl(file_.get(), F_SETLK, &whole) == 0 || (errno != EAGAIN && errno != EACCES);
}

Claim::~Claim() {
  if (is_granted_ && file_.get() >= 0) unlink(path_.c_str());
}

fs::path cache_folder() {
  if (fs::path folder = path_variable("FLYBACK_CACHE_DIR"); !folder.empty()) return folder;
  if (const fs::path base = path_variable("XDG_CACHE_HOME"); base.is_absolute()) return base / "flyback";
  const fs::path home = path_variable("HOME");
  return home.empty() ? home : home / ".cache" / "flyback";
}

DiskCache::DiskCache(fs::path folder, std::uint64_t limit_bytes)
    : folder_(std::move(folder)), limit_bytes_(limit_bytes) {}

std::optional<std::string> DiskCache::load(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = entry_path(folder_, key);
  std::error_code error;
  if (fs::file_size(path, error) > limit_bytes_) return std::nullopt;
  const std::optional<std::string> contents = read_file(path);
  if (!contents) return std::nullopt;
  const std::string& file = *contents;
  const std::size_t line_size = file.find('\n') + 1;
  const std::string_view line = std::string_view(file).substr(0, line_size);
  const std::string_view rest = std::string_view(file).substr(line_size);
  if (!rest.starts_with(key)) return std::nullopt;
  const std::string_view value = rest.substr(key.size());
  if (line != first_line(key, value)) return std::nullopt;
  mark_used(path);
  return std::string(value);
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) {
    throw fs::filesystem_error("no cache folder", std::make_error_code(std::errc::no_such_file_or_directory));
  }
  const std::string bytes = concat(first_line(key, value), key, value);
  if (bytes.size() > limit_bytes_) return;
  make_private_folders(folder_ / kEntriesFolder);
  make_private_folders(folder_ / kPartialFolder);
  TemporaryFolder::sweep(folder_ / kPartialFolder);

  // There is no fsync: what a power cut tears fails its checksum.
  const TemporaryFolder partial(folder_ / kPartialFolder);
  const fs::path draft = partial.path() / "entry";
  write_file(draft, bytes);
  mark_used(draft);
  fs::rename(draft, entry_path(folder_, key));
  account_for(bytes.size());
}

// The tally file's length, in units of a fixed share of the limit, estimates the cache's size from above. Appending
// is atomic, so every process can add to it without a lock, and only a full or missing tally calls for a scan.
void DiskCache::account_for(std::uint64_t bytes) const {
  const std::uint64_t unit = std::max<std::uint64_t>(1, limit_bytes_ / kTallyLimit);
  const auto units = [unit](std::uint64_t size) { return (size + unit - 1) / unit; };

  const fs::path path = folder_ / kTallyFile;
  const FileDescriptor tally(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0600));
  if (tally.get() < 0) throw_file_error("cannot open", path);
  const bool was_empty = length_of(tally) == 0;
  const std::string marks(units(bytes), '\0');
  const bool counted = std::cmp_equal(write(tally.get(), marks.data(), marks.size()), marks.size());
  const std::uint64_t length = length_of(tally);
  if (counted && !was_empty && length <= limit_bytes_ / unit) return;

  const std::uint64_t kept = units(evict());
  const std::uint64_t added_meanwhile = std::max(length_of(tally), length) - length;
  if (ftruncate(tally.get(), static_cast<off_t>(kept + added_meanwhile)) != 0) throw_file_error("cannot write", path);
}

// Frees a fifth of the limit, so that the next scan is far off. Returns the bytes that are left.
std::uint64_t DiskCache::evict() const {
  std::vector<Entry> entries = list_entries(folder_);
  std::ranges::sort(entries, {}, &Entry::last_used);
  std::uint64_t total = total_bytes(entries);
  for (const Entry& entry : entries) {
    if (total <= limit_bytes_ - (limit_bytes_ / 5)) break;
    std::error_code error;
    fs::remove(entry.path, error);
    if (!error) total -= entry.bytes;
  }
  return total;
}

CacheUsage DiskCache::usage() const {
  const std::vector<Entry> entries = list_entries(folder_);
  return {.entries = entries.size(), .bytes = total_bytes(entries)};
}

void DiskCache::clear() const {
  if (folder_.empty()) return;
  std::error_code error;
  for (const Entry& entry : list_entries(folder_)) {
    fs::remove(entry.path, error);
    if (error) throw ToolchainError(concat("cannot remove ", entry.path.string(), ": ", error.message()));
  }
  fs::remove(folder_ / kTallyFile, error);  // If it stays, the next scan only comes sooner.
  TemporaryFolder::sweep(folder_ / kPartialFolder);
}

}  // namespace flyback
