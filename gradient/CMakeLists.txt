target_sources(backflow PRIVATE activity.cc differentiate.cc naming.cc rename.cc sweep.cc)
