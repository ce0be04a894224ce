#include "media/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "media/media_limits.h"
#include "media/stop.h"

namespace qwick {
namespace {

constexpr size_t kKeptComplaintBytes = 4096;
constexpr int kPollMilliseconds = 50;  // how soon a stop is noticed

// Returns the end to write to.
Descriptor open_pipe(Descriptor& read_end) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) throw Error("cannot open a pipe: {}", std::strerror(errno));
  read_end = Descriptor(ends[0]);
  return Descriptor(ends[1]);
}

// Returns an error number.
int spawn(pid_t& id, std::vector<std::string>& arguments, const std::array<int, 3>& standard_files) {
  std::vector<char*> words;
  words.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text = *variable;
    if (text.starts_with("PATH=") || text.starts_with("LD_LIBRARY_PATH=")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (int number = 0; number < 3; ++number) {
    posix_spawn_file_actions_adddup2(&files, standard_files[number], number);
  }
  posix_spawn_file_actions_addclosefrom_np(&files, 3);
  const int error = posix_spawnp(&id, words[0], &files, nullptr, words.data(), variables.data());
  posix_spawn_file_actions_destroy(&files);
  return error;
}

}  // namespace

ChildProcess::ChildProcess(std::vector<std::string> arguments, const Descriptor& input,
                           std::chrono::milliseconds time_limit, std::stop_token stop)
    : program_(arguments[0]), time_limit_(time_limit), stop_(std::move(stop)) {
  const Descriptor output = open_pipe(output_);
  const Descriptor errors = open_pipe(errors_);
  fcntl(output.get(), F_SETPIPE_SZ, 1 << 20);
  const int error = spawn(id_, arguments, {input.get(), output.get(), errors.get()});
  if (error == ENOENT || error == EACCES) {
    throw InvalidRequest(
        "a video file needs ffmpeg, but its program '{}' is not in the PATH. Install ffmpeg, or send a list "
        "of frames",
        program_);
  }
  if (error != 0) throw Error("cannot start {}: {}", program_, std::strerror(error));
  // It is still loading its libraries. A lower limit that it inherited stays.
  for (const auto& [resource, most] :
       {std::pair(RLIMIT_DATA, kFfmpegBytes), std::pair(RLIMIT_CORE, size_t{0})}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max = std::min<rlim_t>(limit.rlim_cur, most);
    prlimit(id_, resource, &limit, nullptr);
  }
}

ChildProcess::~ChildProcess() {
  if (id_ == 0) return;
  kill(id_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(id_, nullptr, 0));
}

void ChildProcess::check_time() const {
  throw_if_stopped(stop_);
  if (std::chrono::steady_clock::now() > start_ + time_limit_) {
    throw InvalidRequest("the video took {} more than the limit of {:g} s", program_,
                         std::chrono::duration<double>(time_limit_).count());
  }
}

void ChildProcess::take_complaints() {
  char text[kKeptComplaintBytes];
  const ssize_t count = TEMP_FAILURE_RETRY(::read(errors_.get(), text, sizeof(text)));
  if (count <= 0) {
    errors_ = Descriptor();
  } else {
    complaints_.append(text, std::min<size_t>(count, kKeptComplaintBytes - complaints_.size()));
  }
}

size_t ChildProcess::read(std::span<char> buffer) {
  size_t filled = 0;
  while (filled < buffer.size() && (output_ || errors_)) {
    check_time();
    pollfd pipes[] = {{output_.get(), POLLIN}, {errors_.get(), POLLIN}};
    if (poll(pipes, 2, kPollMilliseconds) <= 0) continue;
    if (pipes[1].revents != 0) take_complaints();
    if (pipes[0].revents == 0) continue;
    const ssize_t count = TEMP_FAILURE_RETRY(::read(output_.get(), &buffer[filled], buffer.size() - filled));
    if (count <= 0) {
      output_ = Descriptor();
    } else {
      filled += count;
    }
  }
  return filled;
}

bool ChildProcess::has_succeeded() {
  int status = 0;
  while (waitpid(id_, &status, WNOHANG) == 0) {
    check_time();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  id_ = 0;
  return status == 0;
}

}  // namespace qwick
