# What `cmake --install` and `cpack` deliver.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The installed library is shared, so that its users need none of its dependencies' headers. It exports only Backflow's
# own symbols, so that the templates of protobuf and the like stay private.
file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_library(backflow_shared SHARED ${PROJECT_BINARY_DIR}/empty.cc)
set_target_properties(backflow_shared PROPERTIES OUTPUT_NAME backflow EXPORT_NAME backflow VERSION ${PROJECT_VERSION}
                                                 SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(backflow_shared INTERFACE cxx_std_20)
target_link_libraries(backflow_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,backflow>)
if(NOT APPLE) # Its linker has none of these flags.
  target_link_options(backflow_shared PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map
                                              LINKER:-Bsymbolic-functions $<$<CONFIG:Release>:LINKER:--no-undefined>)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/backflow)
install(TARGETS backflow_shared EXPORT backflow INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS backflow_cli)
install(DIRECTORY include/backflow TYPE INCLUDE)
install(DIRECTORY examples/fashion_mnist DESTINATION ${CMAKE_INSTALL_DATADIR}/backflow)
install(FILES README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
install(EXPORT backflow NAMESPACE backflow:: FILE backflow-config.cmake DESTINATION ${package_folder})
# A program that was written for an earlier version compiles with any later one.
write_basic_package_version_file(backflow-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/backflow-config-version.cmake DESTINATION ${package_folder})

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Backflow maintainers")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "graphviz, openmpi-bin, dataset-fashion-mnist")
set(CPACK_BACKFLOW_BUILD ${PROJECT_BINARY_DIR})
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/deb_depends.cmake)
include(CPack)
