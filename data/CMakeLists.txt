target_sources(backflow PRIVATE idx.cc npy.cc npz.cc npz_writer.cc safetensors.cc shards.cc stream.cc tensor_files.cc)
target_sources(backflow PRIVATE column_names.cc csv.cc csv_writer.cc numbers.cc number_reader.cc sheet.cc)
target_sources(backflow PRIVATE encodings.cc stored_encodings.cc)
target_link_libraries(backflow PRIVATE ZLIB::ZLIB nlohmann_json::nlohmann_json backflow::zip)
