target_sources(backflow PRIVATE curves.cc drawing.cc folding.cc graphviz.cc listing.cc outline.cc pages.cc
                                profile_report.cc)
