// Files whose writes stay on this host until they are closed. Any thread may call these.

#ifndef TIEPOINT_TESTS_MOUNTS_PRIVATE_COPIES_H_
#define TIEPOINT_TESTS_MOUNTS_PRIVATE_COPIES_H_

namespace tiepoint::mounts {

// Takes an open file over, and returns a descriptor of a copy. The copy is all zeros, as the file
// was before any host wrote to it, so that the outcome does not depend on which host is first.
int OpenCopy(int file);
// If `fd` is such a copy, it replaces all of its file, which is then closed.
void UploadIfCopy(int fd);

}  // namespace tiepoint::mounts

#endif  // TIEPOINT_TESTS_MOUNTS_PRIVATE_COPIES_H_
