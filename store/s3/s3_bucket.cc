#include "store/s3/s3_bucket.h"

#include <aws/core/utils/stream/PreallocatedStreamBuf.h>
#include <aws/s3/S3Client.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>
#include <isa-l/crc.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <memory>
#include <set>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "base/parallel.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/names.h"
#include "store/s3/s3_connection.h"
#include "store/storage.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

namespace s3 = Aws::S3::Model;
using Aws::Http::HeaderValueCollection;
using Aws::S3::S3Client;

// Lets the SDK read from or write to our memory, without a copy.
class SpanStream : public Aws::IOStream {
 public:
  explicit SpanStream(std::span<const std::byte> bytes)
      : Aws::IOStream(&buffer_),
        buffer_(reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data())),
                bytes.size()) {}

 private:
  Aws::Utils::Stream::PreallocatedStreamBuf buffer_;
};

// As S3 wants it in a header. ISA-L is several times as quick as the SDK's own pass.
std::string Crc32c(std::span<const std::byte> bytes) {
  auto* data = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
  const uint32_t crc = htonl(~crc32_iscsi(data, static_cast<int>(bytes.size()), ~0U));
  return absl::Base64Escape({reinterpret_cast<const char*>(&crc), sizeof(crc)});
}

// Listings have milliseconds, and headers do not.
absl::Time TimeOf(const Aws::Utils::DateTime& time) {
  return absl::FromUnixSeconds(time.Seconds());
}

// The "a" of "a/b/c". Empty for a key that is in no folder.
std::string_view TopFolderOf(std::string_view key) {
  const size_t slash = key.find('/');
  return key.substr(0, slash == std::string_view::npos ? 0 : slash);
}

std::string_view Unquoted(std::string_view etag) {
  return absl::StripSuffix(absl::StripPrefix(etag, "\""), "\"");
}

class S3Bucket : public Bucket {
 public:
  S3Bucket(std::string name, std::string prefix)
      : name_(std::move(name)),
        prefix_(std::move(prefix)),
        is_express_(name_.ends_with("--x-s3") || name_.ends_with("--xa-s3")) {}

  std::string Locate(std::string_view key) const override {
    return JoinPath(absl::StrCat("s3://", name_), JoinPath(prefix_, key));
  }

  absl::StatusOr<Object> Head(std::string_view key) override { return Head(key, nullptr); }

  absl::StatusOr<Object> Get(std::string_view key) override {
    HeaderValueCollection headers;
    TP_ASSIGN_OR_RETURN(const auto result,
                        connection_.Send(&S3Client::GetObject, About<s3::GetObjectRequest>(key),
                                         What("read", key), &headers));
    const Aws::Utils::DateTime now =
        headers.contains("date")
            ? Aws::Utils::DateTime(headers["date"], Aws::Utils::DateFormat::RFC822)
            : Aws::Utils::DateTime::Now();
    return Object{result.GetContentLength(),
                  result.GetETag(),
                  TimeOf(result.GetLastModified()),
                  absl::Milliseconds(now.Millis() - result.GetLastModified().Millis()),
                  {std::istreambuf_iterator<char>(result.GetBody()), {}}};
  }

  absl::Status Read(std::string_view key, std::string_view version, int64_t offset,
                    std::span<std::byte> out) override {
    auto request = About<s3::GetObjectRequest>(key);
    request.SetRange(absl::StrCat("bytes=", offset, "-", offset + std::ssize(out) - 1));
    request.SetIfMatch(std::string(version));
    // The text of an error goes to the same stream, and must fit.
    const bool direct = out.size() >= (64 << 10);
    if (direct) request.SetResponseStreamFactory([out] { return Aws::New<SpanStream>("", out); });
    const auto result = connection_.Send(&S3Client::GetObject, request, What("read", key));
    if (absl::IsAlreadyExists(result.status())) {
      return Failure(absl::StatusCode::kNotFound, "read", key, "it has been replaced");
    }
    TP_RETURN_IF_ERROR(result.status());
    if (result->GetContentLength() != std::ssize(out)) {
      return Failure(absl::StatusCode::kUnimplemented, "read", key, "the store ignored the range");
    }
    if (!direct) result->GetBody().read(reinterpret_cast<char*>(out.data()), std::ssize(out));
    return absl::OkStatus();
  }

  absl::Status Put(std::string_view key, std::string_view contents,
                   std::string_view condition) override {
    auto request = About<s3::PutObjectRequest>(key);
    const auto send = [&] {
      request.SetBody(std::make_shared<std::stringstream>(std::string(contents)));
      return connection_.Send(&S3Client::PutObject, request, What("write", key)).status();
    };
    if (condition == kAlways) return send();
    TP_ASSIGN_OR_RETURN(const bool google, IsGoogle(key));
    if (google) {
      TP_ASSIGN_OR_RETURN(const std::string generation, GenerationFor(key, condition));
      connection_.AddGoogleHeader(request, "x-goog-if-generation-match", generation);
      return send();
    }
    if (condition == kIfAbsent) {
      request.SetIfNoneMatch("*");
      return send();
    }
    request.SetIfMatch(std::string(condition));
    const absl::Status status = send();
    if (!absl::IsAlreadyExists(status)) return status;
    // Older versions of Ceph compare the quotes too, and so refuse the right version.
    TP_ASSIGN_OR_RETURN(const Object there, Head(key));
    if (there.version != condition) return status;
    request.SetIfMatch(std::string(Unquoted(condition)));
    return send();
  }

  absl::Status Delete(std::string_view key) override {
    return UnlessAbsent(
        connection_
            .Send(&S3Client::DeleteObject, About<s3::DeleteObjectRequest>(key), What("remove", key))
            .status());
  }

  absl::StatusOr<std::vector<std::string>> List(std::string_view directory) override {
    const std::string prefix = PrefixOf(directory);
    auto request = Below(prefix).WithDelimiter("/");
    std::vector<std::string> names;
    for (bool more = true; more;) {
      TP_ASSIGN_OR_RETURN(const auto page, ListPage(request, directory));
      for (const auto& object : page.GetContents()) {
        names.emplace_back(absl::StripPrefix(object.GetKey(), prefix));
      }
      for (const auto& common : page.GetCommonPrefixes()) {
        names.emplace_back(absl::StripPrefix(common.GetPrefix(), prefix));
      }
      more = page.GetIsTruncated();
      request.SetContinuationToken(page.GetNextContinuationToken());
    }
    if (is_express_) TP_RETURN_IF_ERROR(BlankEmptyFolders(directory, names));
    // Consoles also make an object of this name, to show an empty folder.
    std::erase(names, "");
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<Tree> ListTree(std::string_view directory) override {
    const std::string prefix = PrefixOf(directory);
    auto request = Below(prefix);
    Tree tree;
    for (bool more = true; more;) {
      TP_ASSIGN_OR_RETURN(const auto page, ListPage(request, directory));
      std::set<std::string> folders;
      for (const auto& object : page.GetContents()) {
        const std::string key(absl::StripPrefix(object.GetKey(), prefix));
        folders.emplace(TopFolderOf(key));
        if (key.empty()) continue;
        // Some stores leave the quotes out here, though not in headers.
        tree.objects[key] = {object.GetSize(), absl::StrCat("\"", Unquoted(object.GetETag()), "\""),
                             TimeOf(object.GetLastModified())};
      }
      more = page.GetIsTruncated();
      const bool filled = more && std::ssize(page.GetContents()) >= page.GetMaxKeys() &&
                          folders.size() == 1 && !folders.contains("");
      // S3 Express lists in no order, and cannot start after a key.
      if (filled && !is_express_ && tree.skipped.insert(*folders.begin()).second) {
        // The last character of Unicode.
        request = Below(prefix).WithStartAfter(prefix + *folders.begin() + "/\U0010FFFF");
      } else {
        request.SetContinuationToken(page.GetNextContinuationToken());
      }
    }
    std::erase_if(tree.objects, [&](const auto& entry) {
      return tree.skipped.contains(std::string(TopFolderOf(entry.first)));
    });
    return tree;
  }

  absl::StatusOr<std::string> StartUpload(std::string_view key) override {
    auto request = About<s3::CreateMultipartUploadRequest>(key);
    TP_ASSIGN_OR_RETURN(const bool google, IsGoogle(key));
    if (!google) request.SetChecksumAlgorithm(s3::ChecksumAlgorithm::CRC32C);
    request.SetContentType("application/octet-stream");
    TP_ASSIGN_OR_RETURN(const auto result,
                        connection_.Send(&S3Client::CreateMultipartUpload, request,
                                         What("start the upload of", key)));
    return result.GetUploadId();
  }

  absl::StatusOr<std::string> UploadPart(std::string_view key, std::string_view upload, int number,
                                         std::span<const std::byte> bytes) override {
    const std::string checksum = Crc32c(bytes);
    auto request = About<s3::UploadPartRequest>(key);
    request.WithUploadId(std::string(upload)).SetPartNumber(number);
    TP_ASSIGN_OR_RETURN(const bool google, IsGoogle(key));
    if (google) {
      connection_.AddGoogleHeader(request, "x-goog-hash", "crc32c=" + checksum);
    } else {
      request.SetChecksumCRC32C(checksum);
    }
    request.SetContentLength(std::ssize(bytes));
    request.SetBody(std::make_shared<SpanStream>(bytes));
    TP_ASSIGN_OR_RETURN(const auto result,
                        connection_.Send(&S3Client::UploadPart, request, What("upload", key)));
    return absl::StrCat(checksum, " ", result.GetETag());
  }

  absl::Status CompleteUpload(std::string_view key, std::string_view upload,
                              std::span<const std::string> receipts) override {
    TP_ASSIGN_OR_RETURN(const bool google, IsGoogle(key));
    s3::CompletedMultipartUpload parts;
    for (int number = 0; const std::string& receipt : receipts) {
      const std::pair<std::string, std::string> halves =
          absl::StrSplit(receipt, absl::MaxSplits(' ', 1));
      auto part = s3::CompletedPart().WithPartNumber(++number).WithETag(halves.second);
      if (!google) part.SetChecksumCRC32C(halves.first);
      parts.AddParts(std::move(part));
    }
    auto request = About<s3::CompleteMultipartUploadRequest>(key);
    request.WithUploadId(std::string(upload)).SetMultipartUpload(std::move(parts));
    // Google refuses any condition here.
    if (!google) request.SetIfNoneMatch("*");
    return connection_
        .Send(&S3Client::CompleteMultipartUpload, request, What("complete the upload of", key))
        .status();
  }

  absl::Status AbortUpload(std::string_view key, std::string_view upload) override {
    auto request = About<s3::AbortMultipartUploadRequest>(key);
    request.SetUploadId(std::string(upload));
    return UnlessAbsent(
        connection_.Send(&S3Client::AbortMultipartUpload, request, What("abort the upload of", key))
            .status());
  }

  absl::StatusOr<std::vector<std::string>> ListUploads(std::string_view key) override {
    const std::string full = JoinPath(prefix_, key);
    // S3 Express takes only a prefix that ends in '/', and MinIO only a whole key.
    auto request = s3::ListMultipartUploadsRequest().WithBucket(name_).WithPrefix(
        is_express_ ? full.substr(0, full.rfind('/') + 1) : full);
    std::vector<std::string> uploads;
    for (bool more = true; more;) {
      TP_ASSIGN_OR_RETURN(const auto page,
                          connection_.Send(&S3Client::ListMultipartUploads, request,
                                           What("list the uploads of", key)));
      for (const auto& upload : page.GetUploads()) {
        if (upload.GetKey() == full) uploads.push_back(upload.GetUploadId());
      }
      // Elsewhere the key itself sorts first, so one page holds its uploads.
      more = is_express_ && page.GetIsTruncated();
      request.SetKeyMarker(page.GetNextKeyMarker());
    }
    return uploads;
  }

 private:
  template <typename Request>
  Request About(std::string_view key) const {
    Request request;
    request.WithBucket(name_).SetKey(JoinPath(prefix_, key));
    return request;
  }

  std::string PrefixOf(std::string_view directory) const {
    const std::string path = JoinPath(prefix_, directory);
    return path.empty() ? path : path + '/';
  }

  s3::ListObjectsV2Request Below(const std::string& prefix) const {
    return s3::ListObjectsV2Request().WithBucket(name_).WithPrefix(prefix);
  }

  absl::StatusOr<s3::ListObjectsV2Result> ListPage(const s3::ListObjectsV2Request& request,
                                                   std::string_view directory) {
    return connection_.Send(&S3Client::ListObjectsV2, request, What("list", directory));
  }

  // S3 Express also lists a folder that holds only unfinished uploads.
  absl::Status BlankEmptyFolders(std::string_view directory, std::vector<std::string>& names) {
    return ParallelFor(names.size(), kRequestsAtOnce, [&](size_t i, int) -> absl::Status {
      if (!names[i].ends_with('/')) return absl::OkStatus();
      auto request = Below(PrefixOf(directory) + names[i]).WithMaxKeys(1);
      for (bool more = true; more;) {
        TP_ASSIGN_OR_RETURN(const auto page, ListPage(request, directory));
        if (!page.GetContents().empty()) return absl::OkStatus();
        more = page.GetIsTruncated();
        request.SetContinuationToken(page.GetNextContinuationToken());
      }
      names[i].clear();
      return absl::OkStatus();
    });
  }

  absl::StatusOr<Object> Head(std::string_view key, HeaderValueCollection* headers) {
    TP_ASSIGN_OR_RETURN(const auto result,
                        connection_.Send(&S3Client::HeadObject, About<s3::HeadObjectRequest>(key),
                                         What("examine", key), headers));
    return Object{result.GetContentLength(), result.GetETag(), TimeOf(result.GetLastModified())};
  }

  // Any answer from the store tells whether it is Google's, so this seldom needs a request.
  absl::StatusOr<bool> IsGoogle(std::string_view key) {
    if (!connection_.has_answered()) {
      const absl::Status status = Head(key).status();
      if (!connection_.has_answered()) TP_RETURN_IF_ERROR(status);
    }
    return connection_.is_google();
  }

  // Google's writes ignore ETags, and can demand the number that it gives each write instead.
  absl::StatusOr<std::string> GenerationFor(std::string_view key, std::string_view condition) {
    if (condition == kIfAbsent) return "0";
    HeaderValueCollection headers;
    TP_ASSIGN_OR_RETURN(const Object there, Head(key, &headers));
    // For another version we send a number that no object has. The refusal is then the store's
    // own, and so the probe sees whether it enforces them.
    const std::string& generation = headers["x-goog-generation"];
    return there.version == condition && !generation.empty() ? generation : "1";
  }

  static absl::Status UnlessAbsent(const absl::Status& status) {
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  std::string What(std::string_view verb, std::string_view key) const {
    return absl::StrCat(verb, " ", Quote(Locate(key)));
  }

  absl::Status Failure(absl::StatusCode code, std::string_view verb, std::string_view key,
                       std::string_view why) const {
    return WithKind({code, absl::StrCat("cannot ", What(verb, key), ": ", why)},
                    ErrorKind::kStorage);
  }

  const std::string name_;
  const std::string prefix_;
  const bool is_express_;
  S3Connection connection_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Bucket>> OpenS3Bucket(std::string_view location) {
  absl::ConsumeSuffix(&location, "/");
  TP_RETURN_IF_ERROR(InContext("s3://BUCKET/PREFIX", CheckFilePath(location)));
  std::pair<std::string, std::string> halves = absl::StrSplit(location, absl::MaxSplits('/', 1));
  return std::make_shared<S3Bucket>(std::move(halves.first), std::move(halves.second));
}

}  // namespace tiepoint
