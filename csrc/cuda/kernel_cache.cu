#include "cuda/kernel_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

// A file has a line with the hash of the code, then the key, then the code.
namespace mg::cuda {
namespace {

namespace fs = std::filesystem;

// Empty if there is to be no cache.
fs::path cache_folder() {
  if (const char* const given = std::getenv("MINIGRAD_CUDA_KERNELS")) return given;
  const char *const caches = std::getenv("XDG_CACHE_HOME"), *const home = std::getenv("HOME");
  if (caches && caches[0] == '/') return fs::path(caches) / "minigrad/kernels";
  return home && home[0] == '/' ? fs::path(home) / ".cache/minigrad/kernels" : fs::path();
}

std::string hash_of(std::string_view text) {
  return std::to_string(std::hash<std::string_view>()(text));
}

// What another user could have written is not run.
std::string read(const fs::path& path, const std::string& key) {
  struct stat found;
  if (stat(path.c_str(), &found) != 0 || !S_ISREG(found.st_mode) || found.st_uid != geteuid())
    return {};
  std::ifstream file(path, std::ios::binary);
  std::string hash;
  std::ostringstream rest;
  std::getline(file, hash), rest << file.rdbuf();
  std::string code = rest.str();
  if (!code.starts_with(key)) return {};
  return hash_of(code.erase(0, key.size())) == hash ? code : std::string();
}

// Ranks write the same file at once, so each writes its own and renames that.
void write(const fs::path& path, const std::string& key, const std::string& code) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::string own = path.string() + ".XXXXXX";
  const int descriptor = mkstemp(own.data());
  if (descriptor < 0) return;
  close(descriptor);
  std::ofstream file(own, std::ios::binary);
  file << hash_of(code) << '\n' << key << code;
  file.close();
  if (!file || std::rename(own.c_str(), path.c_str()) != 0) fs::remove(own, ignored);
}

}  // namespace

std::string cached_code(const std::string& key, const std::function<std::string()>& compile) {
  const fs::path folder = cache_folder(), path = folder / hash_of(key);
  if (folder.empty()) return compile();
  std::string code = read(path, key);
  if (code.empty() && !(code = compile()).empty()) write(path, key, code);
  return code;
}

}  // namespace mg::cuda
