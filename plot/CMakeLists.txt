target_sources(backflow PRIVATE curves.cc drawing.cc listing.cc outline.cc profile_report.cc)
