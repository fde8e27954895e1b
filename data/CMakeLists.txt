find_package(ZLIB REQUIRED)
find_package(nlohmann_json REQUIRED)
# Debian's CMake package for libzip insists on its command-line tools.
find_path(LIBZIP_INCLUDE_DIR zip.h REQUIRED)
find_library(LIBZIP_LIBRARY zip REQUIRED)

target_sources(backflow PRIVATE idx.cc npy.cc npz.cc safetensors.cc stream.cc tensor_files.cc)
target_sources(backflow PRIVATE column_names.cc csv.cc csv_writer.cc numbers.cc number_reader.cc sheet.cc)
target_sources(backflow PRIVATE encodings.cc stored_encodings.cc)
target_include_directories(backflow SYSTEM PRIVATE ${LIBZIP_INCLUDE_DIR})
target_link_libraries(backflow PRIVATE ZLIB::ZLIB nlohmann_json::nlohmann_json ${LIBZIP_LIBRARY})
