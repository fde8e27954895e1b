// NumPy's .npz: a zip archive with an entry NAME.npy for each array.
#include <zip.h>

#include <deque>
#include <memory>

#include "data/formats.h"
#include "runtime/fail.h"

namespace backflow::data {
namespace {

using namespace std::string_view_literals;
using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using Source = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;

constexpr std::string_view kEntryEnding = ".npy";
constexpr std::string_view kEmptyArchive = "PK\x05\x06\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"sv;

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

Tensor read_entry(zip_t* archive, int64_t index, std::string_view name, int64_t& unpacked) {
  try {
    EntryStream stream(archive, index, unpacked);
    if (!is_npy(stream.peek(kSignatureSize))) fail("this is not a NumPy array, so the archive is not an .npz file");
    return read_npy(stream);
  } catch (const Error& error) {
    fail(error, "{}: {}", quote(name), error.what());
  }
}

void check_written(bool succeeded, zip_t* archive) {
  if (!succeeded) fail("cannot make the archive: {}", zip_strerror(archive));
}

// The header and the tensor must live until the archive is closed.
void add_entry(zip_t* archive, const std::string& name, const std::string& header, const Tensor& tensor) {
  if (name.find('\0') != std::string::npos) fail("an .npz file cannot hold the name {}", quote(name));
  const auto fragment = [](std::string_view bytes) {
    return zip_buffer_fragment_t{reinterpret_cast<uint8_t*>(const_cast<char*>(bytes.data())), bytes.size()};
  };
  const std::array fragments{fragment(header), fragment(bytes_of(tensor))};
  Source source(zip_source_buffer_fragment(archive, fragments.data(), fragments.size(), 0), zip_source_free);
  check_written(source != nullptr, archive);
  const int64_t index = zip_file_add(archive, (name + std::string(kEntryEnding)).c_str(), source.get(), 0);
  check_written(index >= 0, archive);
  std::ignore = source.release();
  // A fixed date, 1 January 1980, makes equal tensors give equal files.
  constexpr uint16_t kDate = 1 << 5 | 1;
  check_written(zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0 &&
                    zip_file_set_dostime(archive, index, 0, kDate, 0) == 0,
                archive);
}

void copy_to_file(zip_source_t* source, OutputFile& file) {
  std::string chunk(size_t{1} << 18, '\0');
  int64_t got = zip_source_open(source);
  while (got >= 0 && (got = zip_source_read(source, chunk.data(), chunk.size())) > 0) {
    file.write({chunk.data(), static_cast<size_t>(got)});
  }
  if (got < 0) fail("cannot make the archive: {}", zip_error_strerror(zip_source_error(source)));
}

}  // namespace

bool is_npz(std::string_view start) { return start.starts_with("PK\x03\x04") || start.starts_with("PK\x05\x06"); }

TensorMap read_npz(const std::string& path) {
  const Archive archive(zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard);
  if (archive == nullptr) fail("the archive is cut short or damaged, or is not a plain file");
  TensorMap tensors;
  int64_t unpacked = 0;
  for (int64_t index = 0; index < zip_get_num_entries(archive.get(), 0); ++index) {
    const char* stored_name = zip_get_name(archive.get(), index, ZIP_FL_ENC_RAW);
    if (stored_name == nullptr) fail("the archive is damaged: {}", zip_strerror(archive.get()));
    std::string_view name = stored_name;
    // Tools that repack an archive add these.
    if (name.ends_with('/') || name.starts_with("__MACOSX/")) continue;
    if (name.ends_with(kEntryEnding)) name.remove_suffix(kEntryEnding.size());
    if (!tensors.emplace(name, read_entry(archive.get(), index, name, unpacked)).second) {
      fail("two arrays are called {}", quote(name));
    }
  }
  return tensors;
}

void write_npz(const TensorMap& tensors, OutputFile& file) {
  if (tensors.empty()) return file.write(kEmptyArchive);  // libzip would write nothing.
  // Built in memory, because libzip neither syncs the files that it writes nor takes a descriptor.
  const Source memory(zip_source_buffer_create(nullptr, 0, 0, nullptr), zip_source_free);
  Archive archive(zip_open_from_source(memory.get(), ZIP_TRUNCATE, nullptr), zip_discard);
  if (archive == nullptr) throw std::bad_alloc();
  zip_source_keep(memory.get());
  std::deque<std::string> headers;
  for (const auto& [name, tensor] : tensors) {
    add_entry(archive.get(), name, headers.emplace_back(npy_header(tensor)), tensor);
  }
  check_written(zip_close(archive.get()) == 0, archive.get());
  std::ignore = archive.release();
  copy_to_file(memory.get(), file);
}

}  // namespace backflow::data
