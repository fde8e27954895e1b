// The version of these headers. The build reads it from here.
#pragma once

// NOLINTBEGIN(modernize-macro-to-enum): they are for `#if`.
#define BACKFLOW_VERSION_MAJOR 0
#define BACKFLOW_VERSION_MINOR 1
#define BACKFLOW_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

/// For `#if`: version 1.2.3 is 10203.
#define BACKFLOW_VERSION (BACKFLOW_VERSION_MAJOR * 10000 + BACKFLOW_VERSION_MINOR * 100 + BACKFLOW_VERSION_PATCH)
