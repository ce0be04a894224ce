#include "media/source.h"

#include <fcntl.h>
#include <strings.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/byte_count.h"
#include "media/descriptor.h"
#include "media/download.h"
#include "media/stop.h"
#include "media/url_text.h"

namespace qwick {
namespace {

namespace fs = std::filesystem;

// Takes `prefix`, in either case, off the text if that has it.
bool consume(std::string_view& text, std::string_view prefix) {
  if (text.size() < prefix.size() || strncasecmp(text.data(), prefix.data(), prefix.size()) != 0)
    return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool has_prefix(std::string_view text, std::string_view prefix) { return consume(text, prefix); }

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// `url` is what follows "data:". Its media type is not read, as clients often give a wrong one.
void read_data_url(std::string_view url, Intake& intake) {
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos) throw InvalidRequest("the data URL has no comma before its data");
  const std::string_view type = url.substr(0, comma);
  std::string_view data = url.substr(comma + 1);
  std::string unescaped;
  if (data.find('%') != std::string_view::npos) data = unescaped = percent_decode(data);
  if (has_prefix(trim(type.substr(type.rfind(';') + 1)), "base64")) {
    intake.expect(data.size() / 4 * 3);
    base64_decode(data, [&](std::string_view bytes) { intake.append(bytes); });
  } else {
    intake.append(data);
  }
}

// Both are absolute and normal.
bool is_under(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

}  // namespace

void Intake::expect(size_t bytes) const {
  if (bytes > max_bytes) {
    throw InvalidRequest("the {} is larger than the limit of {}", kind, format_bytes(max_bytes));
  }
}

void Intake::append(std::string_view bytes) {
  throw_if_stopped(stop);
  expect(num_bytes += bytes.size());
  if ((request_bytes += bytes.size()) > max_request_bytes) {
    throw InvalidRequest("the request's {}s are together larger than the limit of {}", kind,
                         format_bytes(max_request_bytes));
  }
  hasher.add(bytes);
  write(bytes);
}

Sources::Sources(const MediaAccess& access) : silence_(access.timeouts.silence) {
  for (const std::string& domain : access.allowed_domains) allowed_hosts_.push_back(canonical_host(domain));
  if (access.allowed_folder.empty()) return;
  std::error_code error;
  if (!fs::is_directory(access.allowed_folder, error)) {
    throw Error("the allowed media path '{}' is not a folder", access.allowed_folder.string());
  }
  folder_ = fs::absolute(access.allowed_folder).lexically_normal();
  real_folder_ = fs::canonical(access.allowed_folder);
}

Digest Sources::read(std::string_view reference, Intake intake) const {
  reference = trim(reference);
  if (consume(reference, "data:")) {
    read_data_url(reference, intake);
  } else if (reference.empty() || reference.size() > kMaxReferenceBytes) {
    throw InvalidRequest("the {}'s URL is {}. Base64 goes in a data URL: data:TYPE;base64,DATA", intake.kind,
                         reference.empty() ? "empty" : "too long");
  } else if (has_prefix(reference, "http://") || has_prefix(reference, "https://")) {
    download(reference, allowed_hosts_, silence_, intake);
  } else if (consume(reference, "file://") || consume(reference, "file:")) {
    if (has_prefix(reference, "localhost/")) consume(reference, "localhost");
    read_file(percent_decode(reference), intake);
  } else if (reference.find("://") == std::string_view::npos) {
    read_file(reference, intake);
  } else {
    throw InvalidRequest("the {}'s URL must start with data:, http:, https: or file:", intake.kind);
  }
  if (intake.num_bytes == 0) throw InvalidRequest("the {} is empty", intake.kind);
  return intake.hasher.finish();
}

void Sources::read_file(const fs::path& path, Intake& intake) const {
  if (folder_.empty()) {
    throw InvalidRequest(
        "the {} must be a data URL or an http(s) URL: files are read only under --allowed-local-media-path",
        intake.kind);
  }
  // One answer for every failure, so that it tells nothing of what exists.
  const auto require = [&](bool holds) {
    if (!holds) throw InvalidRequest("the {} is not a readable file under the allowed folder", intake.kind);
  };
  // The name is judged before the file system is asked, and then the very file that it led to.
  std::error_code error;
  const fs::path name = fs::absolute(path, error).lexically_normal();
  require(name.native().find('\0') == std::string::npos &&
          (is_under(name, folder_) || is_under(name, real_folder_)));
  const Descriptor found(open(name.c_str(), O_PATH | O_CLOEXEC));
  struct stat status {};
  require(found && is_under(fs::read_symlink(found.link(), error), real_folder_) &&
          fstat(found.get(), &status) == 0 && S_ISREG(status.st_mode));
  const Descriptor file(open(found.link().c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  require(static_cast<bool>(file));

  intake.expect(status.st_size);
  std::string buffer(size_t{128} << 10, '\0');
  while (const ssize_t count = TEMP_FAILURE_RETRY(::read(file.get(), buffer.data(), buffer.size()))) {
    require(count > 0);
    intake.append({buffer.data(), static_cast<size_t>(count)});
  }
}

std::vector<std::string> split_frame_list(std::string_view reference) {
  std::vector<std::string> frames;
  reference = trim(reference);
  if (!consume(reference, "data:video/jpeg;base64,")) return frames;
  do {
    if (frames.size() == kMaxListedFrames) {
      throw InvalidRequest("the list has more than the limit of {} frames", kMaxListedFrames);
    }
    const std::string_view frame = reference.substr(0, reference.find(','));
    frames.emplace_back("data:;base64,").append(frame);
    reference.remove_prefix(std::min(frame.size() + 1, reference.size()));
  } while (!reference.empty());
  return frames;
}

}  // namespace qwick
