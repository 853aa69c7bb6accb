#include "store/s3_bucket.h"

#include <aws/core/Aws.h>
#include <aws/core/client/DefaultRetryStrategy.h>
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
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <memory>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "shard/errors.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "store/names.h"
#include "store/storage.h"

namespace tiepoint {
namespace {

namespace s3 = Aws::S3::Model;
using Http = Aws::Http::HttpResponseCode;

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

// The libraries that we ship look for certificates where they were built.
std::string CertificateFile() {
  for (const char* variable : {"AWS_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (const char* path = std::getenv(variable)) return path;
  }
  constexpr const char* kRedHat = "/etc/pki/tls/certs/ca-bundle.crt";
  return access(kRedHat, R_OK) == 0 ? kRedHat : "/etc/ssl/certs/ca-certificates.crt";
}

std::unique_ptr<Aws::S3::S3Client> MakeClient() {
  // Never shut down, as threads may still be in a call when the process exits.
  static const absl::NoDestructor<Aws::SDKOptions> sdk([] {
    Aws::SDKOptions options;
    options.httpOptions.compliantRfc3986Encoding = true;
    Aws::InitAPI(options);
    return options;
  }());
  Aws::S3::S3ClientConfiguration settings;
  settings.caFile = CertificateFile();
  settings.maxConnections = 64;
  settings.connectTimeoutMs = 5'000;
  // The longest silence. Completing a large upload can take a while.
  settings.requestTimeoutMs = 60'000;
  // The SDK's usual setting, AWS_MAX_ATTEMPTS, takes precedence over 8 retries in about 6 s.
  if (std::getenv("AWS_MAX_ATTEMPTS") == nullptr) {
    settings.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(8);
  }
  // We give the checksums of parts ourselves, and check what we read against our own.
  settings.checksumConfig.requestChecksumCalculation =
      Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  settings.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  // Stores other than Amazon's seldom have a host name for each bucket.
  settings.useVirtualAddressing =
      std::getenv("AWS_ENDPOINT_URL") == nullptr && std::getenv("AWS_ENDPOINT_URL_S3") == nullptr;
  return std::make_unique<Aws::S3::S3Client>(settings);
}

absl::StatusCode CodeOf(const Aws::S3::S3Error& error) {
  if (error.GetExceptionName() == "NoSuchBucket") return absl::StatusCode::kFailedPrecondition;
  switch (error.GetResponseCode()) {
    case Http::NOT_FOUND:
      return absl::StatusCode::kNotFound;
    case Http::PRECONDITION_FAILED:
    case Http::CONFLICT:
      return absl::StatusCode::kAlreadyExists;
    case Http::UNAUTHORIZED:
    case Http::FORBIDDEN:
      return absl::StatusCode::kPermissionDenied;
    case Http::NOT_IMPLEMENTED:
      return absl::StatusCode::kUnimplemented;
    default:
      return absl::StatusCode::kUnavailable;
  }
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

class S3Bucket : public Bucket {
 public:
  S3Bucket(std::string name, std::string prefix)
      : name_(std::move(name)), prefix_(std::move(prefix)), client_(MakeClient()) {}

  std::string Locate(std::string_view key) const override {
    return JoinPath(absl::StrCat("s3://", name_), JoinPath(prefix_, key));
  }

  absl::StatusOr<Object> Head(std::string_view key) override {
    const auto outcome = client_->HeadObject(About<s3::HeadObjectRequest>(key));
    TP_RETURN_IF_ERROR(Check(outcome, "examine", key));
    const auto& result = outcome.GetResult();
    return Object{result.GetContentLength(), result.GetETag(), TimeOf(result.GetLastModified())};
  }

  absl::StatusOr<Object> Get(std::string_view key) override {
    auto request = About<s3::GetObjectRequest>(key);
    std::string date;
    request.SetHeadersReceivedEventHandler([&](const auto*, Aws::Http::HttpResponse* response) {
      if (response->HasHeader("date")) date = response->GetHeader("date");
    });
    auto outcome = client_->GetObject(request);
    TP_RETURN_IF_ERROR(Check(outcome, "read", key));
    const auto& result = outcome.GetResult();
    const Aws::Utils::DateTime now =
        date.empty() ? Aws::Utils::DateTime::Now()
                     : Aws::Utils::DateTime(date, Aws::Utils::DateFormat::RFC822);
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
    auto outcome = client_->GetObject(request);
    const absl::Status status = Check(outcome, "read", key);
    if (absl::IsAlreadyExists(status))
      return Failure(absl::StatusCode::kNotFound, "read", key, "it has been replaced");
    TP_RETURN_IF_ERROR(status);
    if (outcome.GetResult().GetContentLength() != std::ssize(out)) {
      return Failure(absl::StatusCode::kUnimplemented, "read", key, "the store ignored the range");
    }
    if (!direct)
      outcome.GetResult().GetBody().read(reinterpret_cast<char*>(out.data()), std::ssize(out));
    return absl::OkStatus();
  }

  absl::Status Put(std::string_view key, std::string_view contents,
                   std::string_view condition) override {
    auto request = About<s3::PutObjectRequest>(key);
    request.SetBody(std::make_shared<std::stringstream>(std::string(contents)));
    if (condition == kIfAbsent) {
      request.SetIfNoneMatch("*");
    } else if (condition != kAlways) {
      request.SetIfMatch(std::string(condition));
    }
    return Check(client_->PutObject(request), "write", key);
  }

  absl::Status Delete(std::string_view key) override {
    return UnlessAbsent(
        Check(client_->DeleteObject(About<s3::DeleteObjectRequest>(key)), "remove", key));
  }

  absl::StatusOr<std::vector<std::string>> List(std::string_view directory) override {
    std::string prefix = JoinPath(prefix_, directory);
    if (!prefix.empty()) prefix += '/';
    s3::ListObjectsV2Request request;
    request.WithBucket(name_).WithPrefix(prefix).SetDelimiter("/");
    std::vector<std::string> names;
    for (bool more = true; more;) {
      const auto outcome = client_->ListObjectsV2(request);
      TP_RETURN_IF_ERROR(Check(outcome, "list", directory));
      const auto& page = outcome.GetResult();
      for (const auto& object : page.GetContents()) {
        names.emplace_back(absl::StripPrefix(object.GetKey(), prefix));
      }
      for (const auto& common : page.GetCommonPrefixes()) {
        names.emplace_back(absl::StripPrefix(common.GetPrefix(), prefix));
      }
      more = page.GetIsTruncated();
      request.SetContinuationToken(page.GetNextContinuationToken());
    }
    // Consoles make an object of this name to show an empty folder.
    std::erase(names, "");
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<Tree> ListTree(std::string_view directory) override {
    std::string prefix = JoinPath(prefix_, directory);
    if (!prefix.empty()) prefix += '/';
    const auto from_start = s3::ListObjectsV2Request().WithBucket(name_).WithPrefix(prefix);
    s3::ListObjectsV2Request request = from_start;
    Tree tree;
    for (bool more = true; more;) {
      const auto outcome = client_->ListObjectsV2(request);
      TP_RETURN_IF_ERROR(Check(outcome, "list", directory));
      const auto& page = outcome.GetResult();
      std::set<std::string> folders;
      for (const auto& object : page.GetContents()) {
        const std::string key(absl::StripPrefix(object.GetKey(), prefix));
        folders.emplace(TopFolderOf(key));
        if (key.empty()) continue;
        tree.objects[key] = {object.GetSize(), object.GetETag(), TimeOf(object.GetLastModified())};
      }
      more = page.GetIsTruncated();
      if (more && !name_.ends_with("--x-s3") && folders.size() == 1 && !folders.contains("") &&
          std::ssize(page.GetContents()) >= page.GetMaxKeys() &&
          tree.skipped.insert(*folders.begin()).second) {
        request = from_start;
        request.SetStartAfter(absl::StrCat(prefix, *folders.begin(), "/\U0010FFFF"));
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
    request.SetChecksumAlgorithm(s3::ChecksumAlgorithm::CRC32C);
    request.SetContentType("application/octet-stream");
    const auto outcome = client_->CreateMultipartUpload(request);
    TP_RETURN_IF_ERROR(Check(outcome, "start the upload of", key));
    return outcome.GetResult().GetUploadId();
  }

  absl::StatusOr<std::string> UploadPart(std::string_view key, std::string_view upload, int number,
                                         std::span<const std::byte> bytes) override {
    const std::string checksum = Crc32c(bytes);
    auto request = About<s3::UploadPartRequest>(key);
    request.WithUploadId(std::string(upload)).WithPartNumber(number).SetChecksumCRC32C(checksum);
    request.SetContentLength(std::ssize(bytes));
    request.SetBody(std::make_shared<SpanStream>(bytes));
    const auto outcome = client_->UploadPart(request);
    TP_RETURN_IF_ERROR(Check(outcome, "upload", key));
    return absl::StrCat(checksum, " ", outcome.GetResult().GetETag());
  }

  absl::Status CompleteUpload(std::string_view key, std::string_view upload,
                              std::span<const std::string> receipts) override {
    s3::CompletedMultipartUpload parts;
    for (int number = 0; const std::string& receipt : receipts) {
      const std::pair<std::string, std::string> halves =
          absl::StrSplit(receipt, absl::MaxSplits(' ', 1));
      parts.AddParts(s3::CompletedPart()
                         .WithPartNumber(++number)
                         .WithChecksumCRC32C(halves.first)
                         .WithETag(halves.second));
    }
    auto request = About<s3::CompleteMultipartUploadRequest>(key);
    request.WithUploadId(std::string(upload))
        .WithIfNoneMatch("*")
        .SetMultipartUpload(std::move(parts));
    return Check(client_->CompleteMultipartUpload(request), "complete the upload of", key);
  }

  absl::Status AbortUpload(std::string_view key, std::string_view upload) override {
    auto request = About<s3::AbortMultipartUploadRequest>(key);
    request.SetUploadId(std::string(upload));
    return UnlessAbsent(Check(client_->AbortMultipartUpload(request), "abort the upload of", key));
  }

  absl::StatusOr<std::vector<std::string>> ListUploads(std::string_view key) override {
    const std::string full = JoinPath(prefix_, key);
    // The key itself sorts first under this prefix, so one page holds its uploads.
    const auto outcome = client_->ListMultipartUploads(
        s3::ListMultipartUploadsRequest().WithBucket(name_).WithPrefix(full));
    TP_RETURN_IF_ERROR(Check(outcome, "list the uploads of", key));
    std::vector<std::string> uploads;
    for (const auto& upload : outcome.GetResult().GetUploads()) {
      if (upload.GetKey() == full) uploads.push_back(upload.GetUploadId());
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

  static absl::Status UnlessAbsent(const absl::Status& status) {
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  absl::Status Failure(absl::StatusCode code, std::string_view verb, std::string_view key,
                       std::string_view why) const {
    return WithKind({code, absl::StrCat("cannot ", verb, " ", Quote(Locate(key)), ": ", why)},
                    ErrorKind::kStorage);
  }

  template <typename Outcome>
  absl::Status Check(const Outcome& outcome, std::string_view verb, std::string_view key) const {
    if (outcome.IsSuccess()) return absl::OkStatus();
    const Aws::S3::S3Error& error = outcome.GetError();
    const absl::StatusCode code = CodeOf(error);
    std::string why = Printable(error.GetMessage());
    if (!error.GetExceptionName().empty())
      absl::StrAppend(&why, " (", Printable(error.GetExceptionName()), ")");
    if (code == absl::StatusCode::kPermissionDenied)
      why += "; check the AWS credentials and what they allow";
    return Failure(code, verb, key, why);
  }

  const std::string name_;
  const std::string prefix_;
  const std::unique_ptr<Aws::S3::S3Client> client_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Bucket>> OpenS3Bucket(std::string_view location) {
  absl::ConsumeSuffix(&location, "/");
  TP_RETURN_IF_ERROR(InContext("s3://BUCKET/PREFIX", CheckFilePath(location)));
  std::pair<std::string, std::string> halves = absl::StrSplit(location, absl::MaxSplits('/', 1));
  return std::make_shared<S3Bucket>(std::move(halves.first), std::move(halves.second));
}

}  // namespace tiepoint
