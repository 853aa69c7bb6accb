#ifndef TIEPOINT_CLI_TABLE_H_
#define TIEPOINT_CLI_TABLE_H_

#include <ostream>
#include <string>
#include <vector>

namespace tiepoint {

// Prints rows, the first of them the headings, in aligned columns. Cells must be printable.
void PrintTable(const std::vector<std::vector<std::string>>& rows, std::ostream& out);

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_TABLE_H_
