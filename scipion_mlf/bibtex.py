"""
@article{Scheres2007,
  title = {Modeling experimental image formation for likelihood-based classification of
           electron microscopy data},
  author = {Scheres, S. H. W. and Nunez-Ramirez, R. and Gomez-Llorente, Y. and San Martin, C.
            and Eggermont, P. P. B. and Carazo, J. M.},
  journal = {Structure},
  volume = {15},
  number = {10},
  pages = {1167-1177},
  year = {2007},
  doi = {https://doi.org/10.1016/j.str.2007.09.003}
}

@article{Pintilie2020,
  title = {Measurement of atom resolvability in cryo-EM maps with Q-scores},
  author = {Pintilie, G. and Zhang, K. and Su, Z. and Li, S. and Schmid, M. F. and Chiu, W.},
  journal = {Nature Methods},
  volume = {17},
  pages = {328-334},
  year = {2020},
  doi = {https://doi.org/10.1038/s41592-020-0731-1}
}

@article{Hintze2016,
  title = {MolProbity's ultimate rotamer-library distributions for model validation},
  author = {Hintze, B. J. and Lewis, S. M. and Richardson, J. S. and Richardson, D. C.},
  journal = {Proteins},
  volume = {84},
  pages = {1177-1189},
  year = {2016},
  doi = {https://doi.org/10.1002/prot.25039}
}
"""
