// NumPy's .npz: a zip archive with an entry NAME.npy for each array.
#include <zip.h>

#include <memory>

#include "data/formats.h"
#include "runtime/fail.h"

namespace backflow::data {
namespace {

constexpr std::string_view kEntryEnding = ".npy";

class EntryStream final : public Stream {
 public:
  EntryStream(zip_t* archive, int64_t index, int64_t& unpacked)
      : entry_(zip_fopen_index(archive, index, 0)), unpacked_(unpacked) {
    if (entry_ == nullptr) fail("cannot be unpacked: {}", zip_strerror(archive));
    zip_stat_t facts;
    is_compressed_ = zip_stat_index(archive, index, 0, &facts) != 0 || facts.comp_method != ZIP_CM_STORE;
  }
  ~EntryStream() override { zip_fclose(entry_); }

 private:
  size_t read_some(char* to, size_t count) override {
    constexpr size_t kMostAtOnce = size_t{1} << 20;  // So that the checksum finds the bytes in the cache.
    const int64_t got = zip_fread(entry_, to, std::min(count, kMostAtOnce));
    if (got < 0) fail("the archive is damaged: {}", zip_file_strerror(entry_));
    if (is_compressed_) count_unpacked(unpacked_, got);
    return got;
  }

  zip_file_t* entry_;
  int64_t& unpacked_;  // by all entries so far
  bool is_compressed_;
};

Tensor read_entry(zip_t* archive, int64_t index, std::string_view name, int64_t& unpacked, std::optional<Half>& half) {
  try {
    EntryStream stream(archive, index, unpacked);
    if (!is_npy(stream.peek(kSignatureSize))) fail("this is not a NumPy array, so the archive is not an .npz file");
    return read_npy(stream, &half);
  } catch (const Error& error) {
    fail(error, "{}: {}", quote(name), error.what());
  }
}

}  // namespace

bool is_npz(std::string_view start) { return start.starts_with("PK\x03\x04") || start.starts_with("PK\x05\x06"); }

NamedTensors read_npz(const std::string& path) {
  const std::unique_ptr<zip_t, decltype(&zip_discard)> archive(zip_open(path.c_str(), ZIP_RDONLY, nullptr),
                                                               zip_discard);
  if (archive == nullptr) fail("the archive is cut short or damaged, or is not a plain file");
  NamedTensors named;
  int64_t unpacked = 0;
  for (int64_t index = 0; index < zip_get_num_entries(archive.get(), 0); ++index) {
    const char* stored_name = zip_get_name(archive.get(), index, ZIP_FL_ENC_RAW);
    if (stored_name == nullptr) fail("the archive is damaged: {}", zip_strerror(archive.get()));
    std::string_view name = stored_name;
    // Tools that repack an archive add these.
    if (name.ends_with('/') || name.starts_with("__MACOSX/")) continue;
    if (name.ends_with(kEntryEnding)) name.remove_suffix(kEntryEnding.size());
    std::optional<Half> half;
    if (!named.tensors.emplace(name, read_entry(archive.get(), index, name, unpacked, half)).second) {
      fail("two arrays are called {}", quote(name));
    }
    if (half) named.halves.emplace(name, *half);
  }
  return named;
}

}  // namespace backflow::data
